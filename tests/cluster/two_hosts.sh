#!/usr/bin/env bash
# The main job learns on two hosts, which are network namespaces, and its gradients cross the link.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/prelude.sh"

host=mpirl-$$-host
add_namespace "${host}1"
add_namespace "${host}2"
ip link add wire netns "${host}1" type veth peer name wire netns "${host}2" ||
    skip "this machine allows no veth links"
for number in 1 2; do
    ip -n "$host$number" address add "10.77.0.$number/24" dev wire
    ip -n "$host$number" link set wire up
done

# In place of ssh: `enter [options] ADDRESS COMMAND`.
cat >"$scratch/enter" <<ENTER
#!/bin/bash
while [[ \$1 == -* ]]; do shift; done
exec ip netns exec "$host\${1##*.}" unshare --uts sh -c "hostname host\${1##*.}; \${*:2}"
ENTER
chmod +x "$scratch/enter"

# Without these two variables MPICH finds a way round the link, since the hosts share a kernel.
MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp timeout 600 ip netns exec "${host}1" \
    mpirun -launcher ssh -launcher-exec "$scratch/enter" -iface wire -hosts 10.77.0.1,10.77.0.2 \
    -np 2 python -m mpirl.run --total_timesteps=4000 --log_path="$scratch/run" \
    >"$scratch/job.log" 2>&1 || fail "the job failed" "$scratch/job.log"

sent=$(ip netns exec "${host}1" cat /sys/class/net/wire/statistics/tx_bytes)
python - "$scratch/run" "$sent" <<'CHECK' || fail "see above" "$scratch/job.log"
import csv, json, pathlib, sys

run, sent = pathlib.Path(sys.argv[1]), int(sys.argv[2])
params = json.loads((run / "params.json").read_text())
*_, last = csv.DictReader((run / "progress.csv").read_text().splitlines())
success, updates = float(last["test/success_rate"]), int(last["total/updates"])
# The float32 matrices between the hidden layers of the actor and the critic, at the least.
gradient_bytes = updates * 2 * (params["layers"] - 1) * params["hidden"] ** 2 * 4
print(f"success {success}; {updates} updates need {gradient_bytes} bytes, and {sent} were sent")
assert success >= 0.9 and sent >= gradient_bytes > 0
CHECK
echo "PASSED two_hosts.sh"
