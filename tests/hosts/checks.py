"""Tests of multi-process jobs on the stand-in plugin. The script `run` starts this in a separate network namespace."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

BUILT, CPU_PLUGIN = Path(sys.argv[1]), sys.argv[2]
PROGRAM = str(BUILT / "examples/hosts")
STAND_IN = str(BUILT / "deps/libaxtree_standin.so")
# A timeout in seconds that no check should come near. It only turns a hang into a failure.
PATIENCE = 600
# mpirun kills all ranks as soon as one fails, which would hide whether they exit by themselves. So each rank runs in a
# shell that records its exit status and then succeeds. The shell of rank N first runs the commands in `$HOST_N`.
SHELL = r"""
rank=${OMPI_COMM_WORLD_RANK:-${RANK:-0}}
export AXTREE_CACHE_DIR=$CACHES/$rank
ulimit -c 0
first=HOST_$rank
eval "${!first:-}"
"$@" > "$LOGS/$rank.out" 2> "$LOGS/$rank.err" &
echo $! > "$LOGS/$rank.pid"
wait $! 2> /dev/null
echo $? > "$LOGS/$rank.tmp" && mv "$LOGS/$rank.tmp" "$LOGS/$rank.status"
"""


@dataclass
class Host:
    status: int
    out: str
    err: str

    def losses(self):
        return [float(line.split()[1]) for line in self.out.splitlines() if line.startswith("loss ")]


def mpirun(hosts):
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(hosts)]


def job(hosts, *arguments, launcher=None, hung=(), **variables):
    """Runs the program, and returns each host's status and output. The `hung` ranks are killed after the others exit.
    """
    logs = Path(tempfile.mkdtemp(dir=SCRATCH))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AXTREE_", "STANDIN_"))}
    environment |= {
        "AXTREE_PLUGIN": STAND_IN,
        "AXTREE_HEARTBEAT_TIMEOUT": "60",
        "STANDIN_PLUGIN": CPU_PLUGIN,
        "STANDIN_HOST_DEVICES": "2",
        "CACHES": str(SCRATCH / "caches"),
        "LOGS": str(logs),
    } | variables
    command = [
        *(mpirun(hosts) if launcher is None else launcher),
        "bash",
        "-c",
        SHELL,
        "-",
        PROGRAM,
        *map(str, arguments),
    ]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)

    def running():
        return [rank for rank in range(hosts) if not (logs / f"{rank}.status").exists()]

    deadline = time.monotonic() + PATIENCE
    while set(running()) - set(hung) and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    left = running()
    for rank in left:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int((logs / f"{rank}.pid").read_text()), signal.SIGKILL)
    assert process.wait(PATIENCE) == 0, "the launcher failed"
    ended = [[(logs / f"{rank}.{kind}").read_text() for kind in ["status", "out", "err"]] for rank in range(hosts)]
    ended = [Host(int(status), out, err) for status, out, err in ended]
    assert left == list(hung), f"the ranks {left} had to be killed: {ended}"
    return ended


def succeeds(*arguments, **options):
    hosts = job(*arguments, **options)
    assert all(host.status == 0 for host in hosts), hosts
    return hosts


def alone(*arguments):
    """One process with one device, on the real plugin."""
    return succeeds(1, *arguments, launcher=[], AXTREE_PLUGIN=CPU_PLUGIN)[0]


def assert_failed(hosts, *parts, but=None):
    """Asserts that every host except rank `but` exited with an error that contains all of `parts`."""
    for rank, host in enumerate(hosts):
        assert rank == but or (host.status == 1 and all(part in host.err for part in parts)), (rank, hosts)


def assert_same_losses(hosts, expected):
    assert len(expected) == 8 and expected[-1] < expected[0], expected
    for host in hosts:
        np.testing.assert_allclose(host.losses(), expected, rtol=1e-4)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def unfinished(folder):
    return list(folder.glob(".axtree-unfinished-*"))


def check_arrays():
    succeeds(4, "arrays")


def check_training_gives_the_losses_of_one_process():
    expected = alone("train", "fully-sharded").losses()
    for way in ["fully-sharded", "tensor-parallel", "both"]:
        assert_same_losses(succeeds(4, "train", way), expected)


def check_a_checkpoint_of_four_hosts_is_grown_and_resumed_on_two():
    def grown(name):
        sizes = ["--axis", "vocab=40", "--axis", "mlp=32"]
        command = [BUILT / "axtree", "resize", SCRATCH / name, "-o", SCRATCH / f"{name}-grown", *sizes]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return SCRATCH / f"{name}-grown"

    alone("train", "fully-sharded", SCRATCH / "one")
    succeeds(4, "train", "fully-sharded", SCRATCH / "four")
    assert len(list((SCRATCH / "four").glob("model-*.safetensors"))) > 1
    hosts = succeeds(2, "resume", "tensor-parallel", grown("four"))
    assert all(host.out.startswith("vocab=40 mlp=32") for host in hosts), hosts
    assert_same_losses(hosts, alone("resume", "fully-sharded", grown("one")).losses())


def check_hosts_write_and_read_their_shares_of_ordinary_files():
    folder, staged = SCRATCH / "files", SCRATCH / "staged"
    succeeds(4, "files", folder)
    # Repeat with shards of several MiB, on an accelerator whose transfers are staged and delayed.
    accelerator = {"STANDIN_PLATFORM": "other", "STANDIN_DMA": "present", "STANDIN_LATE": "1"}
    succeeds(2, "files", staged, STANDIN_HOST_DEVICES="1", **accelerator)
    assert contents(staged / "hosts") == contents(staged / "background") == contents(folder / "alone")
    assert (folder / "hosts.safetensors").read_bytes() == (folder / "alone.safetensors").read_bytes()
    assert contents(folder / "hosts") == contents(folder / "background") == contents(folder / "alone")
    assert len(contents(folder / "hosts")) > 3 and not unfinished(folder)
    with safe_open(folder / "hosts.safetensors", "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("by_rows").ravel(), np.arange(1 << 20))
        np.testing.assert_array_equal(file.get_tensor("by_columns.1"), np.arange(1 << 20).reshape(512, 2, 1024)[:, 1])


def check_a_host_that_is_killed_in_a_save_leaves_the_earlier_checkpoint():
    path = SCRATCH / "saves/latest"
    succeeds(4, "save", path, 1, "none")
    earlier = contents(path)
    for rank in [2, 0]:
        hosts = job(4, "save", path, 2, rank)
        assert hosts[rank].status == 128 + signal.SIGXFSZ, hosts
        assert_failed(hosts, f"host {rank} has died", but=rank)
        assert contents(path) == earlier
        # The unfinished folder is removed at once, unless the killed host is host 0.
        assert len(unfinished(path.parent)) == (rank == 0)
    assert_failed(job(4, "save", path, 2, 3, HOST_3="trap '' XFSZ"), "host 3", "File too large")
    assert contents(path) == earlier and not unfinished(path.parent)
    succeeds(4, "save", path, 2, "none")
    assert contents(path).keys() == earlier.keys() and contents(path) != earlier


def check_a_host_that_is_killed_in_a_step_fails_the_others():
    whole = succeeds(4, "train", "fully-sharded")[0].losses()
    for rank, launch in [(2, "partial"), (0, "pending")]:
        hosts = job(
            4, "train", "fully-sharded", STANDIN_DEAD_PEER=launch, **{f"HOST_{rank}": "export STANDIN_DEATH_AT=9"}
        )
        assert hosts[rank].status == 128 + signal.SIGKILL and 0 < len(hosts[rank].losses()) < len(whole), hosts
        assert_failed(hosts, f"the job has failed: host {rank} has died", but=rank)
        assert all(host.losses() == hosts[rank].losses()[: len(host.losses())] for host in hosts), hosts
        assert hosts[rank].losses() == whole[: len(hosts[rank].losses())]


def check_a_partial_sum_is_never_returned():
    """When a peer freezes, the collective returns at once with no error, long before the heartbeat times out."""
    freeze = "export STANDIN_DEATH=freeze STANDIN_DEATH_AT=4"
    hosts = job(3, "sums", "none", hung=[1], HOST_1=freeze, AXTREE_HEARTBEAT_TIMEOUT="6")
    assert_failed(hosts, "aborted the communicator", "host 1 has sent no heartbeat for 6s", but=1)
    assert all(host.out == "sum 1\nsum 2\nsum 3\n" for host in hosts), hosts


def check_a_launch_that_never_ends_is_given_up():
    """Here host 0 freezes, so the coordinator stops responding too."""
    freeze = "export STANDIN_DEATH=freeze STANDIN_DEATH_AT=4"
    hosts = job(2, "sums", "none", hung=[0], HOST_0=freeze, STANDIN_DEAD_PEER="pending", AXTREE_HEARTBEAT_TIMEOUT="6")
    assert_failed(hosts, "aborted the communicator", "Error: item: ", "host 0 has sent no heartbeat", but=0)
    assert "has not returned" not in hosts[1].err, hosts


def check_a_host_that_is_stuck_in_the_plugin_ends():
    hosts = job(2, "sums", "none", STANDIN_DEAD_PEER="stuck", HOST_1="export STANDIN_DEATH_AT=4")
    assert_failed(hosts, "host 1 has died", "a call into XLA has not returned", but=1)


def check_a_host_that_misses_its_disk_cache_compiles_alone():
    succeeds(3, "sums", "none")
    shutil.rmtree(SCRATCH / "caches/1")
    cached = set((SCRATCH / "caches/0/executables").iterdir())
    inodes = {file.stat().st_ino for file in cached}
    succeeds(3, "sums", "none")
    assert any((SCRATCH / "caches/1/executables").iterdir())
    assert cached and inodes == {file.stat().st_ino for file in (SCRATCH / "caches/0/executables").iterdir()}


def check_hosts_that_part_ways_get_an_error():
    differ = "the hosts are running different programs"
    assert_failed(
        job(2, "sums", "program"), differ, "host 0 reached the program", "host 1 reached the program", "f32[i=4]"
    )
    assert_failed(job(2, "sums", "scalar"), differ, "with the scalars 4.0\n", "with the scalars 4.5\n")
    assert_failed(job(2, "sums", "barrier"), differ, "host 1 reached the barrier `only here`")
    assert_failed(job(2, "sums", "load"), differ, "a load from `step-0`", "a load from `step-1`")
    assert_failed(job(2, "sums", "copies"), differ, "a load from `model.safetensors`, whose values")
    assert_failed(job(2, "sums", "return"), "the program has ended on host 1, but host 0 went on", but=1)
    assert_failed(job(2, "sums", "panic"), "host 1 exited with status 101", but=1)
    assert_failed(
        job(2, "sums", "late", hung=[1], AXTREE_STEP_TIMEOUT="5"), "host 1 did not reach the program", but=1
    )


def check_a_host_that_cannot_start_is_named():
    hosts = job(3, "place", AXTREE_JOIN_TIMEOUT="5", HOST_1="set -- true")
    assert_failed(hosts, "host 1 did not join at 127.0.0.1:", but=1)
    hosts = job(2, "place", HOST_1="export AXTREE_PLUGIN=/no/such/plugin.so")
    assert_failed(hosts[:1], "host 1 could not start XLA", "/no/such/plugin.so")
    assert_failed(job(2, "place", AXTREE_PLUGIN=CPU_PLUGIN), "has no collectives between processes")


def check_hosts_on_one_machine_share_out_its_gpus():
    """The stand-in fails if two processes take the same GPU."""
    cuda = {"AXTREE_PLATFORM": "cuda", "STANDIN_PLATFORM": "cuda", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5"}
    for rank, host in enumerate(succeeds(2, "place", **cuda)):
        assert host.out == f"host {rank} has [cuda:0, cuda:1, cuda:2] of 6\n", host


def check_torchrun_starts_a_job():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    hosts = succeeds(2, "place", launcher=[*torchrun, "--master-addr=127.0.0.1"], OMP_NUM_THREADS="1")
    assert [host.out for host in hosts] == [f"host {rank} has [cpu:0, cpu:1] of 4\n" for rank in range(2)], hosts


def check_the_script_for_one_gpu():
    variables = {
        "AXTREE_PLUGIN": STAND_IN,
        "AXTREE_CACHE_DIR": str(SCRATCH / "caches/shared"),
        "AXTREE_PLATFORM": "cpu",
        "AXTREE_HEARTBEAT_TIMEOUT": "60",
        "STANDIN_PLUGIN": CPU_PLUGIN,
    }
    subprocess.run(
        [Path(__file__).with_name("one-gpu"), PROGRAM], env=os.environ | variables, check=True, timeout=PATIENCE
    )


def bring_up_loopback():
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sh22x", b"lo", up))


def passes(name, check):
    started, outcome = time.monotonic(), "ok"
    try:
        check()
    except (AssertionError, OSError, subprocess.SubprocessError):
        traceback.print_exc()
        outcome = "FAILED"
    title = name.removeprefix("check_").replace("_", " ")
    print(f"{outcome}: {title} ({time.monotonic() - started:.0f} s)", flush=True)
    return outcome == "ok"


if __name__ == "__main__":
    bring_up_loopback()
    checks = {name: check for name, check in globals().items() if name.startswith("check_")}
    chosen = [name for name in checks if any(part in name for part in sys.argv[3:] or [""])]
    assert chosen, f"no such check; there are {list(checks)}"
    with tempfile.TemporaryDirectory() as scratch:
        SCRATCH = Path(scratch)
        failed = [name for name in chosen if not passes(name, checks[name])]
    sys.exit(f"failed: {failed}" if failed else 0)
