#!/bin/bash
# Runs a one-node Slurm cluster on loopback until its standard input closes. Needs root, and Debian's
# slurm-wlm and munge. It prints "ready"; clients then find it through SLURM_CONF=FOLDER/slurm.conf.
#   tests/slurm_cluster.sh FOLDER CONTROLLER_PORT NODE_PORT
set -euo pipefail
# The daemons listen on their host name's address, so they get a host name of their own.
[ "$(uname -n)" = localhost ] || exec unshare --uts sh -c 'hostname localhost && exec bash "$@"' - "$0" "$@"

folder=$1
export SLURM_CONF=$folder/slurm.conf PATH=$PATH:/usr/sbin
mkdir -p "$folder"/{state,spool}
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$2
SlurmdPort=$3
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$folder/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
CONF

stop() {
    timeout 5 scancel --quiet --user=root || true
    for _ in {1..50}; do [ -n "$(timeout 5 squeue --noheader)" ] && sleep 0.1 || break; done
    kill $(jobs -p)
    wait
}
mungekey --create --keyfile="$folder/munge.key"
munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" &> "$folder/munged.log" &
trap stop EXIT
for _ in {1..100}; do [ -S "$folder/munge.socket" ] || sleep 0.1; done
slurmctld -D &> "$folder/slurmctld.log" &
slurmd -D -N localhost &> "$folder/slurmd.log" &
for _ in {1..100}; do
    if [ "$(sinfo --noheader --partition=main --format=%T 2> /dev/null)" = idle ]; then
        echo ready
        cat > /dev/null
        exit
    fi
    sleep 0.2
done
tail "$folder"/*.log >&2
exit 1
