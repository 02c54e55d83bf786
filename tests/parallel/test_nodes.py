"""Two launchers as two nodes, each with its own network and disk if the system allows namespaces."""

import shlex
import shutil
import subprocess
import time

from tests.support.faults import recipe_with
from tests.support.programs import free_port
from tests.support.running import DISTRIBUTED, assert_same_run, command, environment, overrides, train
from torchtune_neuron.checkpoint.run_folder import RunFolder

# The first node stays in the new namespaces, and the second gets its own. Only a virtual cable connects them.
APART = """
set -e
unshare --net --mount sleep 600 & other=$!
trap "kill $other" EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add cable type veth peer name cable netns $other
second="nsenter --target $other --net --mount --wd"
for node in 1 2; do
    on=$([ $node = 1 ] || echo $second)
    $on ip link set lo up; $on ip address add 10.77.0.$node/24 dev cable; $on ip link set cable up
done
$second mount --bind {disk} {shared}
export GLOO_SOCKET_IFNAME=cable
$second {second} & launcher=$!
{first} || status=$?
wait $launcher || status=$?
exit ${{status:-0}}
"""


def has_namespaces():
    probe = "ip link add a type veth peer name b && mount --bind /tmp /tmp"
    return shutil.which("unshare") and not subprocess.run(["unshare", "-rnm", "sh", "-c", probe]).returncode


def on_two_nodes(folder, recipe, settings, processes=1):
    """The run writes to `folder`/disk/run, which under namespaces is `folder`/other/run for the second node."""
    for name in ("disk", "other"):
        (folder / name).mkdir(exist_ok=True)
    is_apart, port = has_namespaces(), free_port()
    first, second = (
        shlex.join(
            command(
                *("run", "--nnodes=2", f"--node_rank={node}", f"--nproc_per_node={processes}", f"--master_port={port}"),
                f"--master_addr={'10.77.0.1' if is_apart else '127.0.0.1'}",
                f"--local_addr={'10.77.0' if is_apart else '127.0.0'}.{node + 1}",
                recipe,
                *overrides(settings | {"output_dir": folder / "disk/run", "remote_dir": folder / "remote"}),
            )
        )
        for node in (0, 1)
    )
    script = APART.format(first=first, second=second, disk=folder / "other", shared=folder / "disk")
    words = ["unshare", "-rnm", "bash", "-c", script] if is_apart else ["bash", "-c", f"{second} & {first} && wait $!"]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, env=environment())


def test_a_killed_rank_ends_both_nodes_and_they_resume_on_another_layout(model_of, chats, tmp_path):
    job = {"model": model_of("gemma"), "dataset": chats, "lora": True, "epochs": 2, "save_every_n_steps": 2}
    kill = f"""
def die(step, sums):
    while IS_LAST and step.number == 4:
        if os.path.exists("{tmp_path}/remote/step_2/manifest.json"):
            open("{tmp_path}/killed", "w").close()
            os.kill(os.getpid(), 9)
before(Step, "backward", die)
"""
    done = on_two_nodes(tmp_path, recipe_with(tmp_path, kill), job | {"parallel.pipeline": 2})
    assert done.returncode == 1, done.stderr
    assert "Rank 1 was killed" in done.stderr
    assert time.time() - (tmp_path / "killed").stat().st_mtime < 60  # a stuck collective would wait for half an hour
    assert list(RunFolder(tmp_path / "disk/run").checkpoints()) == [2]

    # The second node is new, and the first has a checkpoint whose upload did not finish.
    shutil.rmtree(tmp_path / "other")
    (tmp_path / "remote/step_2/manifest.json").unlink()
    done = on_two_nodes(tmp_path, DISTRIBUTED, job | {"parallel.context": 2, "resume_from_checkpoint": True})
    assert done.returncode == 0, done.stderr
    assert "Resuming from" in done.stderr
    train(tmp_path / "whole", **job)
    for name in ("final", "adapter"):
        assert_same_run(tmp_path / "remote", tmp_path / "whole", 2e-4, name)
    assert (tmp_path / "other/run/final").is_dir() == bool(has_namespaces())
