"""The chat page in headless Chromium."""

import re
import shutil

import pytest

from jaxinfer.sampling import SamplingParams
from tests.serving.servers import serving, until
from tests.text.fake_engine import fake_pipeline

pytestmark = pytest.mark.browser

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert not errors and all(url.startswith(page.url) for url in urls)
    page.close()


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_role("button", name="Send").click()


def test_a_reply_streams_with_folded_reasoning_and_joins_the_conversation(client, page, expect):
    client.engine.script, client.engine.delay = "<think>Easy.</think>Héllo 🙂", 0.01
    page.goto(client.url)
    send(page, "One")
    expect(page.locator(".content")).to_have_text("Héllo 🙂")
    expect(page.locator(".speed")).to_have_text(re.compile(r"19 tokens · [\d.]+ tokens/s"))
    expect(page.locator(".reasoning div")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning div")).to_be_visible()
    expect(page.locator(".reasoning div")).to_have_text("Easy.")
    send(page, "Two")
    expect(page.locator(".content")).to_have_text(["Héllo 🙂"] * 2)
    prompt = client.service.pipeline.detokenize(client.engine.requests[1].prompt)
    assert re.findall(r"\n(.*?)<\|end\|>", prompt) == ["One", "Héllo 🙂", "Two"]


def test_markup_from_the_model_or_the_user_stays_text_in_both_views(client, page, expect):
    markup = "<img src=x><b>é</b>&amp;"
    client.engine.script = f"<think>{markup}</think>{markup}"
    page.goto(client.url)
    send(page, markup)
    for part in (".user", ".reasoning div", ".content"):
        expect(page.locator(part)).to_have_text(markup)
    page.get_by_label("Probabilities").check()
    expect(page.locator(".content")).to_be_hidden()
    expect(page.locator(".tokens")).to_have_text(f"<think>{markup}</think>{markup}<|end|>")
    token = page.locator(".tokens span").first
    expect(token).to_have_attribute("title", re.compile(r"^60\.7%"))  # the fake engine's logprob is -0.5
    expect(token).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert page.locator("#log img, #log b").count() == 0


def test_stop_cancels_the_request_and_keeps_the_text(client, page, expect):
    client.engine.script, client.engine.delay = "x" * 4000, 0.05
    page.goto(client.url)
    send(page, "Go")
    expect(page.locator(".content")).to_contain_text("xx")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_contain_text("stopped")
    until(lambda: not client.engine.live, patience=60)
    expect(page.locator(".content")).to_contain_text("xx")


def test_settings_start_from_the_servers_behind_a_key_and_a_bad_one_is_shown(page, expect, tmp_path):
    pipeline = fake_pipeline(tmp_path, defaults=SamplingParams(temperature=0.35))
    with serving(pipeline, tmp_path / "storage", api_key="key") as client:
        page.goto(client.url)
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Connect").click()
        expect(page.get_by_label("temperature")).to_have_value("0.35")
        page.get_by_label("top_p").fill("2")
        send(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text("top_p=2")
        page.get_by_label("top_p").fill("0.5")
        page.get_by_label("Message", exact=True).press("Enter")  # the refused message was put back
        expect(page.locator(".content").last).to_have_text("Hello")
    [request] = pipeline.engine.requests
    assert (request.params.temperature, request.params.top_p) == (0.35, 0.5)
