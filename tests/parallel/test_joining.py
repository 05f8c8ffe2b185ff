"""Finding the other hosts. JAX's detection can contact a cloud's metadata service, so here it is always a mock."""

import signal
import socket
import subprocess
import sys
from argparse import Namespace
from unittest.mock import Mock, call

import jax
import numpy as np
import pytest
from jaxinfer_serving.cli.hosts import on_hosts

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import EngineError, InvalidOption
from jaxinfer.parallel import hosts
from jaxinfer.parallel.mesh import candidate_meshes
from jaxinfer.parallel.options import ClusterOptions


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mock := Mock())
    monkeypatch.setattr(hosts, "global_state", Mock(coordinator_address="127.0.0.1:1234", process_id=0))
    return mock


@pytest.fixture(autouse=True)
def channel(monkeypatch):
    """The sockets between the hosts. Every name resolves as a Debian host's own does."""
    opened = Mock(closed=False, bind_to_random_port=Mock(return_value=5678))
    monkeypatch.setattr(hosts, "_socket", lambda *_: opened)
    for watch in ("LeaderWatch", "FollowerWatch"):
        monkeypatch.setattr(hosts, watch, Mock())
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    return opened


def test_without_the_flags_nothing_is_contacted(initialize, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    work = Mock()
    on_hosts(Namespace(**vars(ClusterOptions())), work, print)
    work.assert_called_once_with(print)
    initialize.assert_not_called()


def test_distributed_leaves_the_finding_to_jax_and_uses_the_coordinator_found(initialize, channel):
    hosts.join(ClusterOptions(distributed=True))
    assert not {"coordinator_address", "cluster_detection_method"} & initialize.call_args.kwargs.keys()
    assert channel.bind_to_random_port.call_args_list == [call("tcp://127.0.0.1")] * 2


@pytest.mark.parametrize("detected", [False, True], ids=["given", "detected"])
@pytest.mark.parametrize(
    ("host", "listens_on"),
    [
        ("node1", "*"),
        ("192.0.2.1", "*"),
        ("localhost", "127.0.1.1"),
        ("127.0.0.1", "127.0.0.1"),
        ("[::1]", "[::1]"),
    ],
)
def test_process_0_keeps_to_loopback_only_if_that_is_what_was_written(initialize, channel, detected, host, listens_on):
    hosts.global_state.coordinator_address = coordinator = f"{host}:1234"
    given = {"coordinator": coordinator, "num_processes": 2, "process_id": 0}
    hosts.join(ClusterOptions(distributed=True) if detected else ClusterOptions(**given))
    assert channel.bind_to_random_port.call_args_list == [call(f"tcp://{listens_on}")] * 2
    bound = None if detected or listens_on == "*" else coordinator
    assert initialize.call_args.kwargs.get("coordinator_bind_address") == bound


def test_a_worker_that_jax_numbers_0_still_follows_the_coordinators_host(channel, monkeypatch):
    monkeypatch.setattr(hosts, "global_state", Mock(coordinator_address="192.0.2.1:8482", process_id=3))
    broadcast = Mock(return_value=np.array([5678, 5679]))
    monkeypatch.setattr(hosts.multihost_utils, "broadcast_one_to_all", broadcast)
    assert jax.process_index() == 0
    assert hosts.join(ClusterOptions(distributed=True)).process_id == 3
    assert broadcast.call_args.kwargs == {"is_source": False}
    assert channel.connect.call_args_list == [call("tcp://192.0.2.1:5678"), call("tcp://192.0.2.1:5679")]


def test_a_command_after_the_stop_is_refused(channel):
    leader = hosts.join(ClusterOptions(distributed=True))
    channel.context.destroy.side_effect = lambda linger: setattr(channel, "closed", True)
    leader.close()
    with pytest.raises(EngineError, match="told to stop"):
        leader.send("forward")


def test_a_signalled_follower_gives_up_on_a_leader_that_never_stops():
    code = (
        "import signal, time; from jaxinfer_serving.cli.hosts import outlast_signals; outlast_signals(1); "
        "signal.raise_signal(signal.SIGTERM); print('still following', flush=True); time.sleep(600)"
    )
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (128 + signal.SIGTERM, "still following\n")
    assert "signal process 0 or all of them" in child.stderr


def test_a_dp_that_does_not_divide_the_hosts_devices_is_refused():
    devices = [Mock(process_index=index // 2) for index in range(4)]
    with pytest.raises(InvalidOption, match="dp=3 does not divide the 4 devices"):
        candidate_meshes(devices, EngineOptions(dp=3), experts=8, cache_heads=2)


def test_an_explicit_coordinator_turns_detection_off(initialize):
    hosts.join(ClusterOptions(coordinator="127.0.0.1:1234", num_processes=2, process_id=0))
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert initialize.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:1234"


def test_finding_no_cluster_says_what_to_give(initialize):
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(InvalidOption, match=r"no TPU pod or Slurm job.*--coordinator"):
        hosts.join(ClusterOptions(distributed=True))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"coordinator": "host:1"}, "give all three"),
        ({"coordinator": "host", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "host:1", "num_processes": 2, "process_id": 2}, "less than --num-processes 2"),
    ],
)
def test_flags_that_make_no_cluster_are_refused(flags, words):
    with pytest.raises(InvalidOption, match=words):
        ClusterOptions(**flags)
