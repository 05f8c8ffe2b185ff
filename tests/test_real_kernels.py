"""Real Granite on the GPU and TPU kernels, under the interpreter, through both front doors."""

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from tests.reference import real
from tests.serving.servers import COMPLETIONS, serving_process

pytestmark = [pytest.mark.real, pytest.mark.parametrize("kernels", ["gpu", "tpu"])]

SIZES = {"dtype": "float32", "tp": 1, "max_num_seqs": 2, "max_step_tokens": 16, "max_model_len": 128}
CASES = real.cases(real.GRANITE)[:2]  # the second prompt is read in chunks while the first sequence decodes
TOKENS = 4


def assert_matches(case, tokens, logprobs):
    assert tokens == case.continuation[:TOKENS]
    np.testing.assert_allclose(logprobs, case.logprobs[:TOKENS], atol=2e-3, rtol=0)


def test_llm_gives_the_greedy_tokens_of_transformers(kernels):
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
    with LLM(real.GRANITE, kernels=kernels, **SIZES) as llm:
        assert f"attention: {kernels}, experts: {kernels}, matmul: {kernels}" in repr(llm)
        results = llm.generate([case.prompt for case in CASES], params)
    for case, result in zip(CASES, results, strict=True):
        assert_matches(case, result.token_ids, [each.logprob for each in result.logprobs])


@pytest.mark.exhaustive
def test_serve_gives_the_greedy_tokens_of_transformers(kernels, tmp_path):
    flags = [part for name, value in SIZES.items() for part in (f"--{name.replace('_', '-')}", value)]
    case = CASES[0]
    with serving_process(real.GRANITE, tmp_path, "--kernels", kernels, *flags, patience=1800) as client:
        body = {"prompt": case.prompt, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0}
        [choice] = client.post(COMPLETIONS, **body)["choices"]
        text = client.post("/detokenize", tokens=case.continuation[:TOKENS])["content"]
    assert choice["text"] == text
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], case.logprobs[:TOKENS], atol=2e-3, rtol=0)
