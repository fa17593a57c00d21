"""The web server of `vpet-fast label`. It answers only its own page, on this machine, with the token."""

import logging
import re
import secrets
from typing import TYPE_CHECKING, Any

import waitress
from flask import Flask, Response, abort, jsonify, render_template, request
from werkzeug.exceptions import HTTPException

from vpet_fast import VPetError

if TYPE_CHECKING:
    from vpet_fast.annotation.session import Session

LOOPBACK = "127.0.0.1"
HOSTS = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # An SSH tunnel may have any port.
SIDES = {"small": 320, "large": 1280, "full": 4096}
MAX_REQUEST_BYTES = 2**20
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_server(session: "Session", port: int) -> tuple[Any, str]:
    """A waitress server for the `session`, on `port` or a free one if that is 0, and its address."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page of images always queues.
    try:
        server = waitress.create_server(
            create_app(session, token),
            host=LOOPBACK,
            port=port,
            threads=8,
            max_request_body_size=MAX_REQUEST_BYTES,
        )
    except OSError as error:
        raise VPetError(f"cannot listen on port {port}: {error.strerror}; choose another --port") from error
    return server, f"http://{LOOPBACK}:{server.effective_port}/?token={token}"


def create_app(session: "Session", token: str) -> Flask:
    """The page of the `session`. Every address has the `token`, as a cookie would reach other ports too."""
    app, labels = Flask(__name__, template_folder="."), session.labels

    def image(value: object) -> int:
        if type(value) is not int or not 0 <= value < len(session.pool.entries):
            abort(404, "There is no such image.")
        return value

    def field(name: str, kind: type, within: object = None) -> Any:
        within = request.get_json() if within is None else within
        if not isinstance(within, dict) or not isinstance(within.get(name), kind):
            abort(400, f"The request lacks {name!r}.")
        return within[name]

    @app.before_request
    def guard() -> None:
        if not HOSTS.fullmatch(request.host):
            abort(403, "Open this page as localhost or 127.0.0.1.")
        # Another site may link to the page, as a notebook's terminal does, but may not load anything from it.
        own = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        linked = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
        if not (own or linked) or request.origin not in (None, f"http://{request.host}"):
            abort(403, "Other sites cannot use this page.")
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "Open the whole address that `vpet-fast label` printed, with its token.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(VPetError)
    @app.errorhandler(HTTPException)
    def refuse(error: Exception) -> Response:
        text, code = (error.description, error.code) if isinstance(error, HTTPException) else (error, 409)
        return Response(str(text).encode(errors="backslashreplace"), code, mimetype="text/plain")

    @app.get("/")
    def page() -> str:
        return render_template("page.html", token=token)

    @app.get("/image/<int:number>/<any(small, large, full):size>")
    def picture(number: int, size: str) -> Response:
        content = session.picture(image(number), SIDES[size])
        return Response(content, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @app.get("/status")
    def status() -> Response:
        return jsonify(session.status([*map(image, request.args.getlist("id", int))]))

    @app.get("/view/<name>")
    def view(name: str) -> Response:
        like, start = request.args.get("image", type=int), max(0, request.args.get("start", 0, int))
        return jsonify(session.view(name, request.args.get("label"), like and image(like), start))

    @app.get("/command")
    def command() -> Response:
        return jsonify(session.command())

    @app.post("/label")
    def give() -> Response:
        items = {image(field("id", int, item)): item for item in field("images", list)}
        given, seen = (
            {row: field(key, str, item) for row, item in items.items()} for key in ("label", "seen")
        )
        return jsonify(labels.give(given, seen, field("test", bool)))

    @app.post("/skip")
    def skip() -> Response:
        return jsonify(labels.skip([*map(image, field("images", list))]))

    @app.post("/add")
    def add() -> Response:
        return jsonify(labels.add(field("name", str)))

    @app.post("/rename")
    def rename() -> Response:
        return jsonify(labels.rename(field("old", str), field("name", str)))

    @app.post("/undo")
    def undo() -> Response:
        labels.undo(field("action", int))
        return jsonify(None)

    return app
