# shellcheck shell=bash source-path=SCRIPTDIR
# Sourced by the Slurm scripts: `start_slurm` makes a cluster of one node, and `inside` reaches it.
source "$(dirname "${BASH_SOURCE[0]}")/prelude.sh"
need munged munge
need slurmctld slurmctld
need slurmd slurmd
need sbatch slurm-client

# The daemons listen on every address, so they get a namespace that has only loopback.
cluster=mpirl-slurm-$$
add_namespace "$cluster"
ip -n "$cluster" address add 127.0.0.2/8 dev lo # getaddrinfo wants an address besides 127.0.0.1
inside() { timeout 900 ip netns exec "$cluster" "$@"; }

shopt -s globstar
await() { # DESCRIPTION COMMAND...
    local deadline=$((SECONDS + 300))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "gave up waiting for $1" "$scratch"/**/*.log
        sleep 1
    done
}

start_slurm() {
    mkdir "$scratch/state" "$scratch/spool"
    echo CgroupPlugin=cgroup/v1 >"$scratch/cgroup.conf"
    export SLURM_CONF=$scratch/slurm.conf
    cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$scratch/munge.socket
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
    mungekey --create --keyfile="$scratch/munge.key"
    daemon munged --foreground --force --key-file="$scratch/munge.key" \
        --socket="$scratch/munge.socket" --pid-file="$scratch/munge.pid" \
        --seed-file="$scratch/munge.seed"
    await munged test -S "$scratch/munge.socket"
    daemon slurmctld -D
    # Killed MPICH ranks leave shared memory behind, under job numbers that every run here reuses.
    daemon sh -c 'mount -t tmpfs tmpfs /dev/shm && exec slurmd -D'
    await "an idle node" node_is_idle
}
daemon() { setsid --fork ip netns exec "$cluster" "$@" >>"$scratch/daemons.log" 2>&1; }
node_is_idle() { [[ $(inside sinfo --noheader --format=%T) == idle ]]; }

runs="$scratch/it's \"100%j\" \$(false) #1" # must stay text, for bash and for sbatch
