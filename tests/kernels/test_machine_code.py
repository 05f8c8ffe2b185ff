"""What the GPU kernels compile to, read from their machine code. Nothing here runs or is timed."""

from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

import jax
import pytest
from jax import lax

from benchmarks import machine_code
from benchmarks.machine_code import KERNELS, STREAMING_KERNELS, instructions_a_byte
from benchmarks.support import sass
from jaxinfer.kernels import hardware, tiles
from jaxinfer.kernels.recurrence.state import RecurrenceSpec
from jaxinfer.plan import targets
from jaxinfer.plan.executable import Executable
from tests.kernels.test_compilation import attention, dense, experts, lower, recurrence
from tests.plan.hlo import copies_of

pytestmark = [
    pytest.mark.compile,
    pytest.mark.skipif(not any(map(find_spec, targets.COMPILERS["cuda"])), reason="needs the cuda extra"),
    pytest.mark.skipif(not all(map(sass.find_tool, ("ptxas", "nvdisasm"))), reason="needs nvidia-cuda-nvdisasm"),
    pytest.mark.filterwarnings("ignore:Some donated buffers"),
]
CARDS = ("h100", "rtx4090")
LLAMA, QWEN = "llama-3.1-8b", "qwen3-30b-a3b"
STEPS = [(LLAMA, 1, None), (QWEN, 1, None), (QWEN, 1, "int4"), (QWEN, 64, None), (QWEN, 2048, None)]
MOST_LAUNCHES = {LLAMA: 15, QWEN: 18 if jax.__version_info__ >= (0, 12) else 19}  # in a layer of floats

SINKS = partial(attention, heads=64, kv_heads=8, size=64, sinks=True, window=128)  # gpt-oss
LATENT = partial(attention, heads=128, kv_heads=1, size=576, latent_dim=512)  # DeepSeek-V3
FP8_CACHE = partial(attention, heads=32, kv_heads=8, size=128, kv_cache_dtype="fp8")  # Llama
DELTA_RULE = RecurrenceSpec(32, 16, 128, 128, taps=4, corrects=True)  # Qwen3-Next
MAMBA = RecurrenceSpec(64, 8, 128, 64, taps=4, corrects=False)  # Nemotron 3
ALONE = {
    "sinks_decode": SINKS(1),
    "sinks_prefill": SINKS(2048),
    "latent_decode": LATENT(1),
    "latent_prefill": LATENT(2048),
    "fp8_cache_decode": FP8_CACHE(1),
    "fp8_cache_latent_prefill": LATENT(2048, kv_cache_dtype="fp8"),
    "int8": dense(1, 4096, 14336, "int8"),
    "int4": dense(1, 4096, 14336, "int4"),
    "awq": dense(1, 4096, 14336, "awq"),
    "fp8": experts(1, 8, 7168, 2048, form="fp8_in_blocks"),  # DeepSeek-V3
    "mxfp4": experts(1, 8, 2880, 2880, bias=True, form="mxfp4"),  # gpt-oss
    "int4_prefill": dense(2048, 4096, 14336, "int4"),
}
# Bits a weight, and a bound on instructions a byte. An H100 can issue 8.6 in the time that its memory takes for one.
UNPACKING = {"int8": (8, 4), "int4": (4, 4), "awq": (4, 4), "fp8": (8, 4), "mxfp4": (4, 6)}


@pytest.fixture(autouse=True)
def no_tuned_tiles(monkeypatch):
    """These tests are of the defaults, whatever this machine's owner has tuned."""
    monkeypatch.setattr(hardware, "load_table", lambda chip: tiles.TileTable())


@cache
def step(card, model, tokens, quantize):
    return machine_code.compile_forward(machine_code.two_layers(model), card, tokens, quantize)


@cache
def alone(card, name):
    return sass.Program.compile(lower(card, ALONE[name]))


def steps(wanted=lambda tokens: True):
    cases = [(card, *case) for card in CARDS for case in STEPS if wanted(case[1])]
    return pytest.mark.parametrize(("card", "model", "tokens", "quantize"), cases)


def assert_sound(program, card):
    streaming = program.named(*STREAMING_KERNELS)
    assert streaming
    for launch in program.named(*KERNELS):
        assert launch.code.spilled_bytes == 0, launch.name
        assert launch.shared_bytes <= targets.parse(card).chip.shared_memory, launch.name
    for launch in streaming:
        assert launch.code.tensor_core_instructions > 0, launch.name
        assert launch.code.bytes_in_flight * launch.threads >= 4096, launch.name


def assert_fills(program, card):
    for launch in program.named(*STREAMING_KERNELS):
        assert launch.blocks >= targets.parse(card).chip.multiprocessors, launch.name


@steps()
def test_a_steps_kernels_fit_use_tensor_cores_and_load_while_they_multiply(card, model, tokens, quantize):
    assert_sound(step(card, model, tokens, quantize), card)


@steps()
def test_a_step_never_waits_for_the_host(card, model, tokens, quantize):
    program = step(card, model, tokens, quantize)
    assert program.host_waits == 0 and program.outermost == ("CommandBuffer",)


@steps()
def test_a_step_copies_no_pool_and_decode_copies_no_weight(card, model, tokens, quantize):
    executable = Executable.of(step(card, model, tokens, quantize).compiled)
    pools = [each for each in executable.entry if each.op == "parameter" and "pools" in each.source]
    pool_bytes = [2 * pool.size for pool in pools]
    assert len(pools) == 2 and executable.aliased_bytes >= sum(pool_bytes)
    assert executable.temp_bytes < min(pool_bytes)
    if tokens <= 64:
        assert copies_of(executable, "params") == []


@steps(lambda tokens: tokens == 1)
def test_at_batch_1_every_matmul_is_ours_and_fills_the_card(card, model, tokens, quantize):
    program = step(card, model, tokens, quantize)
    assert sum("_matmul" in launch.name for launch in machine_code.one_layer(program)) == 4
    assert_fills(program, card)


@pytest.mark.parametrize(("model", "tokens"), [(LLAMA, 1), (QWEN, 1), (QWEN, 64)])
def test_a_layer_takes_few_launches(model, tokens):
    names = [launch.name for launch in machine_code.one_layer(step("h100", model, tokens, None))]
    assert len(names) <= MOST_LAUNCHES[model], names


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize("card", CARDS)
def test_kernels_of_other_models_are_as_sound(card, name):
    assert_sound(alone(card, name), card)
    assert_fills(alone(card, name), card)


def test_a_block_of_hopper_takes_64_heads_of_a_latent():
    [launch] = alone("h100", "latent_prefill").named("paged_attention")
    assert launch.blocks == 2048 * 128 // 64


@pytest.mark.parametrize(
    "program",
    [experts(2048, 16, 7168, 2048, form="fp8_in_blocks"), experts(2048, 128, 2880, 2880, bias=True, form="mxfp4")],
    ids=["deepseek", "gpt_oss"],
)
def test_a_long_prefill_unpacks_no_stack_of_experts_and_copies_none(program):
    compiled = sass.Program.compile(lower("h100", program))
    assert_sound(compiled, "h100")
    assert copies_of(Executable.of(compiled.compiled), "weights") == []


def test_one_token_transposes_no_map_of_latent_attention():
    config = replace(machine_code.two_layers("deepseek-v3"), layers=1, experts=None, scheme=None)
    executable = Executable.of(machine_code.compile_forward(config, "h100", 1).compiled)
    assert copies_of(executable, "params['layers'][0]['attention']") == []


def test_an_fp8_cache_needs_no_card_that_can_convert_it():
    assert_sound(alone("a100", "fp8_cache_decode"), "a100")


@pytest.mark.parametrize("name", [*UNPACKING, "qwen_int4"])
@pytest.mark.parametrize("card", CARDS)
def test_unpacking_takes_few_instructions_and_converts_no_integer(card, name):
    program = step(card, QWEN, 1, "int4") if name == "qwen_int4" else alone(card, name)
    bits, bound = UNPACKING[name.removeprefix("qwen_")]
    launches = program.named("packed_matmul")
    assert launches
    for launch in launches:
        assert instructions_a_byte(launch, bits) < bound, launch.name
        assert launch.code.count("I2F") == launch.code.count("I2FP") == 0, launch.name


def tuned(monkeypatch, **values):
    class Table(tiles.TileTable):
        def choose(self, kernel, shape, default, candidates):
            return default._replace(**{name: value for name, value in values.items() if name in candidates})

    monkeypatch.setattr(hardware, "load_table", lambda chip: Table())


def test_left_to_xla_a_matmul_by_one_token_is_padded_onto_tensor_cores(monkeypatch):
    tuned(monkeypatch, by="xla")
    program = sass.Program.compile(lower("h100", dense(1, 4096, 4096, None)))
    assert not program.named(*KERNELS)
    assert [launch.code.tensor_core_instructions > 0 for launch in program.named("gemm_fusion")] == [True]


def test_single_buffering_would_be_noticed(monkeypatch):
    tuned(monkeypatch, stages=3)
    [launch] = sass.Program.compile(lower("h100", SINKS(1))).named("paged_attention")
    assert launch.code.tensor_core_instructions > 0 and launch.code.bytes_in_flight == 0


def test_a_wait_for_the_host_would_be_noticed():
    def halve_until_small(device, array):
        return partial(lax.while_loop, lambda x: x.sum() > 1, lambda x: x / 2), (array((1024,), "float32"),)

    assert sass.Program.compile(lower("h100", halve_until_small)).host_waits == 1


@pytest.mark.parametrize(("card", "spec", "drafts"), [("h100", DELTA_RULE, 0), ("rtx4090", MAMBA, 7)])
def test_the_recurrence_keeps_its_matrix_in_registers_and_scans_on_tensor_cores(card, spec, drafts):
    program = sass.Program.compile(lower(card, recurrence(512, spec, drafts)))
    advance, scan = program.named("recurrence_advance", "recurrence_scan")
    assert advance.code.spilled_bytes == 0 and scan.code.spilled_bytes <= 32  # a thread's share of the matrix is 128
    assert scan.code.tensor_core_instructions > 0 and scan.shared_bytes <= targets.parse(card).chip.shared_memory
