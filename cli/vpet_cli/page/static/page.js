// The labelling page. The server decides everything; this shows its answers and sends the user's actions.
// Names reach the document only as text nodes and attributes, never as markup.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const POLL_MS = 2000;
const GLANCE_MS = 250; // Once an image has been the current one for this long, its guess stays as it was read.
const DIGITS = [..."1234567890"];
const ABOUT = {
  next: "The images that teach the most. New ones follow when these are done.",
  check: "Random images, without a guess. They become the test split, so label all that you can.",
  labelled: "The labelled images. Give one another class to correct it.",
  certain: "The safest guesses. Correct any wrong one, then confirm the rest at once.",
  uncertain: "Images on the border between two classes.",
  wrong: "Labels that the other labels speak against.",
  similar: "The nearest unlabelled images, for finding more of a rare class.",
};

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

let status = { classes: [] }; // the server's newest
let view = { name: "next", label: null, image: null, start: 0 };
let shown = { images: [], total: 0, page: 0 }; // the server's answer to that view
let cursor = 0;
let cursorSince = 0;
let marked = 0; // among the classes that match the typed name
let busy = true; // while images are loading, no key labels any
let unsaved = 0;
let version = 0; // raised by every action, so that an answer from before it is dropped
let queue = Promise.resolve(); // actions reach the server one by one, in order
let restored = 0;
let fault = null; // what polling last met, which is shown until it has passed
const selected = new Set();
const undoable = [];

// The server

function address(path, parameters = []) {
  return `${path}?${new URLSearchParams([["token", TOKEN], ...parameters])}`;
}

async function ask(path, { parameters, body } = {}) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path, parameters), body ? post : {}).catch(() => {
    throw new Error("vpet-fast label does not answer. If it has ended, start it again and open its new address.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function warn(text) {
  $("alert-text").textContent = text ?? "";
  $("alert").hidden = !text;
}

function takeStatus(answer) {
  status = answer;
  if (answer.restored > restored) {
    warn(`An older copy was saved over ${answer.file}. Its edits are kept, and ${counted(answer.restored - restored, "newer row")} ` +
      "put back: open it afresh. To remove a label there, empty its cell.");
  }
  restored = answer.restored;
}

async function load(changes = {}) {
  view = { ...view, start: 0, ...changes };
  const mine = ++version;
  busy = true;
  draw();
  await queue;
  const parameters = ["label", "image", "start"].filter((key) => view[key] !== null).map((key) => [key, view[key]]);
  const answer = await ask(`view/${view.name}`, { parameters }).catch((error) => warn(error.message));
  if (mine !== version) return;
  if (answer) takeStatus(answer);
  if (answer?.total && !answer.images.length) return load();
  // The first picks are worth the few seconds that they take.
  const waiting = view.name === "next" && !status.ready && status.reading;
  shown = answer && !waiting ? answer : { images: [], total: 0, page: 0 };
  busy = false;
  selected.clear();
  moveTo(0);
}

// Brings the images in sight up to date. A guess changes only if asked, or where there was none.
async function refresh(newGuesses = false) {
  const mine = version;
  const answer = await ask("status", { parameters: shown.images.map((image) => ["id", image.id]) });
  if (mine !== version) return;
  takeStatus(answer);
  const known = new Set(answer.classes.map((each) => each.name));
  shown.images.forEach((image, at) => {
    const read = at === cursor && performance.now() - cursorSince > GLANCE_MS;
    const keep = image.guesses.length && image.guesses.every((name) => known.has(name)) && (!newGuesses || read);
    const guesses = view.name === "check" ? [] : keep ? image.guesses : answer.images[at].guesses;
    Object.assign(image, answer.images[at], { guesses });
  });
  draw();
}

async function poll() {
  try {
    if (!busy && !unsaved) await (shown.images.length ? refresh() : load());
    if (!busy && !unsaved && $("alert-text").textContent === fault) warn(null);
  } catch (error) {
    warn((fault = error.message));
  }
  setTimeout(poll, status.ready || !status.reading ? POLL_MS : POLL_MS / 4);
}

// Sends an action after the earlier ones. `revert` takes it off the page if it fails; `then` follows the last one.
function send(work, { revert = () => {}, then = () => refresh(true) } = {}) {
  const mine = ++version;
  unsaved++;
  draw();
  queue = queue.then(work).catch((error) => {
    revert();
    then = () => refresh(true);
    warn(`Not saved: ${error.message}`);
    $("saved").dataset.failed = "true";
  }).then(() => {
    unsaved--;
    if (mine === version) {
      busy = false;
      then().catch((error) => warn(error.message));
    }
    draw();
  });
}

function act(path, body, options) {
  const place = { view, shown, cursor };
  delete $("saved").dataset.failed;
  send(async () => {
    undoable.push({ ...place, action: await ask(path, { body }) });
    options?.saved?.();
  }, options);
}

// Actions

const inBatches = () => view.name === "next" || view.name === "check";
const listsLabels = () => view.name === "labelled" || view.name === "wrong";
const isOpen = (image) => !image.label && !image.skipped;
const takesGuess = (image) => !image.label || view.name === "wrong";
const confirmable = () => shown.images.filter((image) => isOpen(image) && image.guesses.length);

function targets() {
  return busy ? [] : shown.images.filter((image, at) => (selected.size ? selected.has(at) : at === cursor));
}

// Changes images on the page at once, saves that, and moves on. They show as saved only once they are.
function change(images, path, body, fields, newGuesses) {
  if (!images.length) return;
  const before = images.map((image) => ({ ...image }));
  images.forEach((image) => Object.assign(image, fields(image), { saving: (image.saving ?? 0) + 1 }));
  const done = !listsLabels() && !shown.images.some(isOpen);
  act(path, body, {
    saved: () => images.forEach((image) => image.saving--),
    revert: () => images.forEach((image, at) => Object.assign(image, before[at], { saving: image.saving - 1 })),
    then: () => (done ? load({ start: view.start }) : refresh(newGuesses)),
  });
  busy = done;
  selected.clear();
  const order = shown.images.map((_, step) => (cursor + 1 + step) % shown.images.length);
  const next = listsLabels() ? cursor + 1 : order.find((at) => isOpen(shown.images[at]));
  moveTo(images.every(isOpen) ? cursor : next ?? cursor);
}

function give(images, labelOf) {
  const body = {
    images: images.map((image) => ({ id: image.id, label: labelOf(image), seen: image.label })),
    test: view.name === "check",
  };
  const news = images.some((image) => labelOf(image) !== image.guesses[0]);
  change(images, "label", body, (image) => ({ label: labelOf(image) }), news);
}

function giveClass(name) {
  if (busy) return;
  if (!status.classes.some((each) => each.name === name)) {
    status.classes.push({ name, labelled: 0, checked: 0, guessed: 0 }); // so that its key works at once
    if (!targets().length) act("add", { name });
  }
  stopTyping();
  give(targets(), () => name);
}

function confirm(images) {
  if (!busy) give(images.filter((image) => image.guesses.length), (image) => image.guesses[0]);
}

function skip() {
  const images = targets().filter(isOpen);
  if (!images.length) return moveTo(cursor + 1);
  change(images, "skip", { images: images.map((image) => image.id) }, () => ({ skipped: true }), false);
}

function removeLabels() {
  give(targets().filter((image) => image.label), () => "");
}

function undo() {
  busy = true;
  send(async () => {
    const last = undoable.at(-1);
    if (!last) return;
    await ask("undo", { body: { action: last.action } });
    undoable.pop();
    ({ view, shown } = last);
    selected.clear();
    moveTo(last.cursor);
  }, { then: settle });
}

// Keeps the keys off until the images in sight are as the server has them.
async function settle() {
  const mine = version;
  busy = true;
  await refresh(true).finally(() => {
    if (mine === version) busy = false;
    draw();
  });
}

function moveTo(at, extend = false) {
  if (extend) selected.add(cursor);
  cursor = Math.max(0, Math.min(at, shown.images.length - 1));
  if (extend) selected.add(cursor);
  cursorSince = performance.now();
  draw();
}

function show(name, label = view.label) {
  const known = status.classes.some((each) => each.name === label);
  const rarest = status.classes.filter((each) => each.labelled).sort((a, b) => a.labelled - b.labelled)[0];
  return load({ name, image: null, label: known ? label : name === "similar" ? rarest?.name ?? null : null });
}

function moreLikeThis() {
  const image = shown.images[cursor];
  if (image && !$("more").hidden) load({ name: "similar", image: image.id });
}

function turnPage(step) {
  const start = view.start + step * shown.page;
  // Images that have just been labelled have left the list, and the later ones have moved up.
  const gone = step > 0 && !listsLabels() ? shown.images.filter((image) => !isOpen(image)).length : 0;
  if (!inBatches() && start < shown.total && (step > 0 || view.start)) load({ start: Math.max(0, start - gone) });
}

function stepClass(step) {
  const names = [...$("chosen").options].map((option) => option.value || null);
  const at = (names.indexOf(view.label) + step + names.length) % names.length;
  show(inBatches() ? "labelled" : view.name, names[at]);
}

// Classes

// A class that is named by a digit has that key. The others take the free digits in order.
function keyed() {
  const names = status.classes.map((each) => each.name);
  const free = DIGITS.filter((digit) => !names.includes(digit));
  return status.classes.map((each, at) => ({
    ...each,
    key: DIGITS.includes(each.name) ? each.name : free.shift() ?? "",
    hue: (at * 137.5 + 250) % 360,
  }));
}

const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });
const typedName = (input) => input.value.trim().replace(/\s+/g, " ").normalize();

// The classes to list: all, those with a key first, or the best matches of the typed name and then that name.
function matches() {
  const text = typedName($("typed"));
  const lower = text.toLowerCase();
  const classes = keyed();
  if (!text) return [...classes.filter((each) => each.key), ...classes.filter((each) => !each.key).sort(byName)];
  const rank = ({ name }) => (name === text ? 0 : name.toLowerCase() === lower ? 1 : name.toLowerCase().startsWith(lower) ? 2 : 3);
  const found = classes.filter((each) => each.name.toLowerCase().includes(lower)).sort((a, b) => rank(a) - rank(b) || byName(a, b));
  return found.some((each) => each.name === text) ? found : [...found, { name: text, isNew: true }];
}

function stopTyping() {
  $("typed").value = "";
  marked = 0;
  $("main").focus();
  draw();
}

function openNaming(renaming) {
  const image = shown.images[cursor];
  const names = keyed().sort(byName).map((each) => each.name);
  $("old").replaceChildren(...names.map((name) => new Option(name, name)));
  $("names").replaceChildren(...(renaming ? names : []).map((name) => new Option(name, name)));
  $("old").value = [inBatches() ? null : view.label, image?.label, image?.guesses[0], names[0]].find(Boolean);
  $("old-field").hidden = $("naming-hint").hidden = !renaming;
  $("naming-title").textContent = renaming ? "Rename or merge a class" : "Add a class";
  $("new").value = "";
  drawNaming();
  $("naming").showModal();
}

function drawNaming() {
  const name = typedName($("new"));
  const merges = name !== $("old").value && status.classes.some((each) => each.name === name);
  $("naming-submit").textContent = $("old-field").hidden ? "Add" : merges ? "Merge" : "Rename";
}

function submitNaming(event) {
  event.preventDefault();
  $("naming").close();
  const [old, name] = [$("old").value, typedName($("new"))];
  if ($("old-field").hidden) return act("add", { name });
  busy = true;
  act("rename", { old, name }, { then: () => (view.label === old && !inBatches() ? load({ label: name }) : settle()) });
}

async function openTraining() {
  await queue;
  const [command, problem] = await ask("command").then((text) => [text], (error) => [null, error.message]);
  await refresh().catch(() => {});
  const sum = (field) => status.classes.reduce((total, each) => total + each[field], 0);
  const trained = status.classes.filter((each) => each.labelled);
  const single = trained.filter((each) => each.labelled === 1).map((each) => each.name);
  $("summary").textContent = problem ??
    `${counted(sum("labelled"), "label")} of ${counted(trained.length, "class", "classes")} are saved in ${status.file}. Run this:`;
  $("command").textContent = command;
  $("command").hidden = $("copy").hidden = $("advice").hidden = !command;
  $("copy").textContent = "Copy";
  $("advice").textContent = [
    single.length ? `With a single label, and worth another: ${single.slice(0, 5).join(", ")}${single.length > 5 ? " and others" : ""}.` : "",
    sum("checked") ? `The sweep measures its accuracy on the ${counted(sum("checked"), "checked image")}.`
      : "The sweep can tell its accuracy only if you check some random images first; 50 are a good start.",
  ].join(" ");
  if (!$("training").open) $("training").showModal();
}

// Drawing

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function tinted(node, each) {
  node.style.setProperty("--hue", each?.hue ?? 0);
  return node;
}

const keyOf = (each) => tinted(element("span", { className: "key" }, each?.key), each);
const nameOf = (text) => element("span", { className: "name", dir: "auto", title: text }, text);
const pictureOf = (image, size) => element("img", { src: address(`image/${image.id}/${size}`), alt: "" });

// Rebuilds a part only if what it shows has changed, which keeps the focus, a click and an open list.
function redraw(node, content, build) {
  const signature = JSON.stringify(content);
  if (node.signature !== signature) node.replaceChildren(...build().filter(Boolean));
  node.signature = signature;
}

function draw() {
  const classes = new Map(keyed().map((each) => [each.name, each]));
  $("main").ariaBusy = busy;
  $("saved").textContent = unsaved ? "Saving…" : $("saved").dataset.failed ? "Not saved" : undoable.length ? "Saved" : "";
  $("undo").disabled = !undoable.length;
  $("rename").disabled = !classes.size;
  drawClasses();
  drawBar();
  drawStage(classes);
  drawGrid(classes);
  if (status.count) drawFooter();
}

function drawClasses() {
  const [listed, typing] = [matches(), Boolean(typedName($("typed")))];
  const hint = "No classes yet. Type a name for the large image, and press Enter.";
  redraw($("classes"), [listed, typing && marked], () => (!listed.length ? [element("li", { className: "hint" }, hint)] : listed.map((each, at) =>
    element("li", { className: typing && at === marked ? "marked" : "" },
      element("button", { className: "give", tabIndex: -1, onclick: () => giveClass(each.name) },
        each.isNew ? "New:" : keyOf(each), nameOf(each.name)),
      !each.isNew && element("button", {
        className: "count",
        tabIndex: -1,
        title: `Show this class: ${number(each.labelled)} labelled, ${number(each.checked)} checked, ${number(each.guessed)} guessed`,
        onclick: () => show(inBatches() ? "labelled" : view.name, each.name),
      }, `${number(each.labelled)} ›`)))));
  $("classes").querySelector(".marked")?.scrollIntoView({ block: "nearest" });
}

function drawBar() {
  const byImage = view.name === "similar" && view.image !== null;
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaCurrent = tab.dataset.view === view.name && !byImage;
  const names = keyed().sort(byName).map((each) => each.name);
  const all = view.name !== "similar";
  redraw($("chosen"), [names, all], () => [all && new Option("All classes", ""), ...names.map((name) => new Option(name, name))]);
  $("chosen").value = view.label ?? "";
  $("chosen").hidden = inBatches() || byImage;
  $("example").hidden = !byImage;
  if (byImage) $("example").src = address(`image/${view.image}/small`);
  $("about").textContent = ABOUT[view.name];
  $("paging").hidden = inBatches() || shown.total <= shown.page;
  $("range").textContent = `${number(view.start + 1)}–${number(view.start + shown.images.length)} of ${number(shown.total)}`;
  $("empty").hidden = !status.count || shown.images.length > 0;
  $("empty").textContent = whyEmpty();
}

function whyEmpty() {
  if (view.name === "labelled") return "Nothing is labelled here yet.";
  if (view.name !== "check" && !status.ready && status.reading) {
    return "Reading the first images. Meanwhile you can add classes, or label random images under Check accuracy.";
  }
  const taught = status.classes.filter((each) => each.labelled).length;
  if (view.name === "similar" && view.image === null && !taught) return "Label an image first.";
  if (!inBatches() && view.name !== "similar" && taught < 2) return "Guesses start once two classes have a label.";
  if (view.name === "wrong") return "No label looks wrong.";
  if (view.label && view.name.endsWith("certain")) return "No image is guessed to be of this class. More like a class may find some.";
  return view.name === "similar" ? "There is no image to compare." : "Every image is labelled or skipped.";
}

function drawStage(classes) {
  const image = shown.images[cursor];
  $("stage").hidden = !image;
  if (!image) return;
  // The small picture is there at once, so the last image is never shown in this one's place.
  redraw($("picture"), image.id, () => {
    if (shown.images[cursor + 1]) pictureOf(shown.images[cursor + 1], "large");
    return [pictureOf(image, "small"), Object.assign(pictureOf(image, "large"), { alt: image.path })];
  });
  $("picture").href = address(`image/${image.id}/full`);
  $("path").textContent = selected.size > 1 ? `${selected.size} images are selected` : image.path;
  const guesses = takesGuess(image) ? image.guesses.filter((name) => name !== image.label) : [];
  const hint = classes.size ? "Press a class's key, or type a name." : "What is this? Type a name, and press Enter.";
  redraw($("guesses"), [image.label, image.test, guesses.map((name) => classes.get(name)), hint], () => [
    image.label && element("span", { className: "name" }, image.test ? "Checked as " : "Labelled ",
      element("strong", { dir: "auto" }, image.label), guesses.length && ", but looks like"),
    !image.label && !guesses.length && hint,
    ...guesses.map((name, at) => element("button", { className: at ? "" : "first", tabIndex: -1, onclick: () => giveClass(name) },
      keyOf(classes.get(name)), nameOf(at ? name : `${name}?`), !at && element("kbd", {}, "Enter"))),
  ]);
  const open = confirmable().length;
  $("confirm-text").textContent = `Confirm all ${open}`;
  $("confirm-all").hidden = !open;
  $("skip-text").textContent = image.label ? "Keep" : "Skip";
  $("remove").hidden = !image.label;
  $("more").hidden = view.name === "check" || image.test; // Test images must not steer the training labels.
}

const columns = () => (inBatches() ? 3 : 4);

function drawGrid(classes) {
  const grid = $("grid");
  grid.style.setProperty("--columns", columns());
  grid.style.setProperty("--rows", columns() + 1);
  redraw(grid, shown.images.map((image) => image.id), () => shown.images.map((image, at) =>
    element("li", { role: "option", title: image.path, onclick: (event) => clickImage(at, event) },
      element("div", { className: "frame" }, pictureOf(image, "small")), element("div", { className: "caption" }))));
  shown.images.forEach((image, at) => {
    const each = classes.get(image.label || image.guesses[0]);
    const card = tinted(grid.children[at], each);
    const states = { current: at === cursor, labelled: image.label, skipped: image.skipped && !image.label, saving: image.saving };
    card.className = Object.keys(states).filter((state) => states[state]).join(" ");
    card.ariaSelected = selected.has(at);
    const mark = image.saving ? "…" : image.test ? "test:" : "✓";
    const parts = image.label ? [mark, image.label] : image.skipped ? ["skipped"] : each ? [each, `${each.name}?`] : [];
    redraw(card.lastChild, parts, () => parts.map((part, place) => (place ? nameOf(part) : part.name ? keyOf(part) : part)));
  });
}

function drawFooter() {
  const sum = (field) => status.classes.reduce((total, each) => total + each[field], 0);
  const { accuracy } = status;
  document.title = `${status.name} · vpet-fast`;
  $("name").textContent = status.name;
  $("counts").textContent = `${number(sum("labelled"))} labelled and ${number(sum("checked"))} checked, of ${counted(status.count, "image")}`;
  $("accuracy").textContent = accuracy
    ? `Guesses are ${percent(accuracy.right / accuracy.total)} right on ${counted(accuracy.total, "checked image")} ` +
      `(95% interval: ${accuracy.interval.map(percent).join(" to ")})`
    : "Accuracy is unknown until there are guesses and checked images";
  $("progress").textContent = [
    status.error ? `Stopped reading: ${status.error}` : status.reading ? `Reading images: ${number(status.read)} so far` : "",
    status.unreadable ? `${number(status.unreadable)} unreadable` : "",
  ].filter(Boolean).join(" · ");
}

// Keys and clicks

function clickImage(at, event) {
  if (event.shiftKey) {
    for (let each = Math.min(at, cursor); each <= Math.max(at, cursor); each++) selected.add(each);
  } else if (event.ctrlKey || event.metaKey) {
    if (!selected.size && at !== cursor) selected.add(cursor);
    if (!selected.delete(at)) selected.add(at);
  } else {
    selected.clear();
  }
  moveTo(at);
}

// What a key does while a class's name is being typed; nothing means that the field gets it.
function typingAction({ key }) {
  const listed = typedName($("typed")) ? matches() : [];
  const mark = (step) => () => {
    marked = Math.max(0, Math.min(marked + step, listed.length - 1));
    draw();
  };
  return {
    Enter: () => (listed[marked] ? giveClass(listed[marked].name) : stopTyping()),
    Escape: stopTyping,
    ArrowUp: mark(-1),
    ArrowDown: mark(1),
  }[key];
}

function plainAction(event) {
  const { key, shiftKey, repeat } = event;
  const move = (step) => () => {
    if (!shiftKey) selected.clear();
    if (shown.images[cursor + step]) moveTo(cursor + step, shiftKey);
    draw();
  };
  const once = (action) => () => repeat || action(); // A held key must not run through unseen images.
  const digit = keyed().find((each) => each.key === key);
  if (digit) return once(() => giveClass(digit.name));
  if (event.target.matches("button") && (key === "Enter" || key === " ")) return undefined;
  return {
    Enter: once(() => confirm(shiftKey ? confirmable() : targets().filter(takesGuess))),
    " ": once(skip),
    Backspace: once(undo),
    Delete: once(removeLabels),
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    ArrowUp: move(-columns()),
    ArrowDown: move(columns()),
    PageUp: () => turnPage(-1),
    PageDown: () => turnPage(1),
    Escape: () => {
      warn(null);
      selected.clear();
      stopTyping();
    },
    "/": () => $("typed").focus(),
    "?": () => $("help").showModal(),
  }[key];
}

function keyAction(event) {
  if (event.target === $("typed")) return typingAction(event); // On a Mac, Alt and a letter type an accent.
  if (event.altKey && !event.ctrlKey) {
    const button = document.querySelector(`[data-key="${event.code.replace(/^Key/, "")}"]`);
    return button ? () => button.click() : { ArrowUp: () => stepClass(-1), ArrowDown: () => stepClass(1) }[event.key];
  }
  if (event.ctrlKey || event.metaKey) {
    const selectAll = () => {
      shown.images.forEach((image, at) => (listsLabels() || isOpen(image)) && selected.add(at));
      draw();
    };
    return { z: undo, a: selectAll }[event.key];
  }
  if (event.target === $("chosen")) return undefined;
  const action = plainAction(event);
  if (!action && /^(\S|Dead|Process)$/u.test(event.key)) $("typed").focus(); // The field then gets this key.
  return action;
}

document.addEventListener("keydown", (event) => {
  const action = event.isComposing || document.querySelector("dialog[open]") ? undefined : keyAction(event);
  if (action) {
    event.preventDefault();
    action();
  }
});

// After a click the keys go on labelling, and Enter does not press that button again.
document.addEventListener("click", (event) => {
  if (event.target.closest("button, a") && !document.querySelector("dialog[open]")) $("main").focus();
});
for (const dialog of document.querySelectorAll("dialog")) dialog.onclose = () => document.activeElement === $("typed") || $("main").focus();
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => show(tab.dataset.view);
for (const button of document.querySelectorAll("[data-key]")) {
  button.title = `Alt+${button.dataset.key}`;
  $("shortcuts").append(element("dt", {}, element("kbd", {}, `Alt ${button.dataset.key}`)), element("dd", {}, button.firstChild.textContent));
}
const CLICKS = {
  undo,
  skip,
  remove: removeLabels,
  more: moreLikeThis,
  train: openTraining,
  "confirm-all": () => confirm(confirmable()),
  add: () => openNaming(false),
  rename: () => openNaming(true),
  previous: () => turnPage(-1),
  following: () => turnPage(1),
  dismiss: () => warn(null),
  "help-button": () => $("help").showModal(),
  copy: () => navigator.clipboard.writeText($("command").textContent).then(() => ($("copy").textContent = "Copied")),
};
for (const [id, action] of Object.entries(CLICKS)) $(id).onclick = action;
$("typed").oninput = () => {
  marked = 0;
  draw();
};
$("chosen").onchange = () => {
  $("main").focus();
  show(view.name, $("chosen").value || null);
};
$("naming-form").oninput = drawNaming;
$("naming-form").onsubmit = submitNaming;
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

load().then(poll);
