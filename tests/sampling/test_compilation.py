"""The real TPU and CUDA compilers, at full size. This shows what they build, not how fast it runs."""

import re

import jax
import pytest

from jaxinfer.engine.compiled import RANK, abstract
from jaxinfer.engine.sampler import Sampler, SamplerState
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.plan import targets
from tests.plan import absent_tpus
from tests.sampling.batch import mesh_of, sorted_lengths

ROWS, VOCAB, MAX_LEN = 256, 151_936, 32_768
USUAL = ("admit", "greedy", "begin", "begin with masks", "top_k", "top_p", "cut", "draw", "finalists")


def shapes_for(mesh, device, rows=ROWS):
    """Every program of the sampler, by its short name."""
    sampler = Sampler(mesh, Hardware.of(device))
    draws = abstract(mesh, RANK, jax.eval_shape(lambda: SamplerState.initial(ROWS, VOCAB, MAX_LEN)))
    shapes = [sampler.admit_shape(draws), sampler.logprobs_shape(draws, rows), *sampler.shapes(draws, rows)]
    return {shape.name.removeprefix("sampler ").partition(",")[0]: shape for shape in shapes}


def assert_no_sort_or_copy(compiled):
    text = compiled.as_text()
    assert max(sorted_lengths(text), default=0) < VOCAB / 16
    assert not re.search(rf"s32\[{ROWS},({2 * VOCAB}|{MAX_LEN})\]\S* (copy|reshape)\(", text)
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * ROWS * VOCAB * 4


def waits_for_the_host(shape, folder):
    """Compile for a GPU. Counts the branches, and the loops whose trip count is known only on the device."""
    compiled = shape.function.lower(*shape.args).compile({"xla_dump_to": str(folder)})
    assert_no_sort_or_copy(compiled)
    [schedule] = folder.glob("*thunk_sequence.txt")
    thunks = re.findall(r"^ *\d+: (k\w+)", schedule.read_text(), re.M)
    assert thunks
    counted = [line for line in compiled.as_text().splitlines() if " while(" in line and "known_trip_count" in line]
    return thunks.count("kConditional") + thunks.count("kWhile") - len(counted)


@pytest.mark.compile
@pytest.mark.parametrize(("target", "rows", "names"), [("h100", 256, None), ("rtx4090", 16, (*USUAL, "dry"))])
def test_on_a_gpu_only_dry_makes_the_host_wait(target, rows, names, tmp_path):
    [device] = targets.parse(target).devices()
    shapes = shapes_for(mesh_of(device), device, rows)
    assert [name for name in names or shapes if waits_for_the_host(shapes[name], tmp_path / name)] == ["dry"]


@pytest.mark.compile
@absent_tpus.needs_libtpu
def test_the_sampler_compiles_for_a_tpu_without_sorting_the_vocabulary_or_copying_its_state():
    [device] = targets.parse("v6e-1").devices()
    for shape in shapes_for(mesh_of(device), device).values():
        assert_no_sort_or_copy(shape.compile())


def test_the_sampler_lowers_for_a_tpu_without_sorting_the_vocabulary():
    """Lowering needs no compiler."""
    [device] = absent_tpus.devices("v6e-1")
    mesh = mesh_of(device).abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        text = "".join(absent_tpus.lower(mesh, each.function, *each.args) for each in shapes_for(mesh, device).values())
    top_ks = re.findall(r"chlo\.top_k\(.*?: tensor<(?:\d+x)*(\d+)x\w+>", text)
    sorts = re.findall(r'"stablehlo\.sort".*?\}\) : \(tensor<(?:\d+x)*(\d+)x\w+>', text, re.S)
    assert top_ks and sorts
    assert max(map(int, top_ks + sorts)) < VOCAB / 16
