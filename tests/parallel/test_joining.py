"""Finding the other hosts. JAX's detection can contact a cloud's metadata service, so here it is always a mock."""

from argparse import Namespace
from unittest.mock import Mock

import jax
import pytest
from jaxinfer_serving.cli.hosts import on_hosts

from jaxinfer.errors import InvalidOption
from jaxinfer.parallel import hosts
from jaxinfer.parallel.options import ClusterOptions


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mock := Mock())
    monkeypatch.setattr(hosts, "global_state", Mock(coordinator_address="127.0.0.1:1234"))
    monkeypatch.setattr(hosts, "Leader", Mock())
    return mock


def test_without_the_flags_nothing_is_contacted(initialize, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    work = Mock()
    on_hosts(Namespace(**vars(ClusterOptions())), work, print)
    work.assert_called_once_with(print)
    initialize.assert_not_called()


def test_distributed_leaves_the_finding_to_jax_and_uses_the_coordinator_found(initialize):
    hosts.join(ClusterOptions(distributed=True))
    assert not {"coordinator_address", "cluster_detection_method"} & initialize.call_args.kwargs.keys()
    assert str(hosts.Leader.call_args.args[0]) == "127.0.0.1"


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
