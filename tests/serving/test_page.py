"""The chat page in headless Chromium."""

import io
import re
import shutil

import pytest
from PIL import Image

from jaxinfer.sampling import SamplingParams
from tests.serving.servers import serving, until
from tests.text.fake_engine import fake_pipeline
from tests.text.test_images import vision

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
def page(browser, request):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **getattr(request, "param", {}))
    page, errors, urls = context.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert not errors and all(url.startswith((page.url, "data:")) for url in urls)
    context.close()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def finished(page):
    page.locator("#send:enabled").wait_for()


def send(page, text, wait=True):
    page.get_by_label("Message", exact=True).fill(text)
    button(page, "Send").click()
    if wait:
        finished(page)


def turns(client):
    return re.findall(r"\n(.*?)<\|end\|>", client.prompt)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_a_reply_streams_with_folded_reasoning_and_joins_the_conversation(client, page, expect):
    client.engine.script, client.engine.delay = "<think>Easy.</think>Héllo 🙂", 0.01
    page.goto(client.url)
    send(page, "One")
    expect(page.locator(".content")).to_have_text("Héllo 🙂")
    expect(page.locator(".speed")).to_have_text(re.compile(r"19 tokens( · [\d.]+ tokens/s)?$"))
    expect(page.locator(".thought")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".thought")).to_be_visible()
    expect(page.locator(".thought")).to_have_text("Easy.")
    page.get_by_label("max_tokens").fill("1")
    send(page, "Two")
    expect(page.locator(".speed").last).to_have_text("1 token · token limit reached")
    assert turns(client) == ["One", "Héllo 🙂", "Two"]


def test_markdown_is_rendered_each_block_in_its_direction_and_can_be_copied(client, page, expect):
    client.engine.script = text = "- a\n- **b**\n\n| x |\n|---|\n| 1 |\n\n```html\n<b>&amp;\n```\n\nשלום"
    page.goto(client.url)
    send(page, "مرحبا")
    for selector, shown in {"li strong": "b", "td": "1", "pre": "<b>&amp;"}.items():
        expect(page.locator(f".content {selector}")).to_have_text(shown)
    for selector, direction in {".text": "rtl", ".content ul": "ltr", ".content > p": "rtl"}.items():
        expect(page.locator(selector)).to_have_css("direction", direction)
    button(page, "Copy code").click()
    until(lambda: clipboard(page) == "<b>&amp;")
    button(page.locator(".assistant"), "Copy").click()
    until(lambda: clipboard(page) == text)


def test_markup_stays_text_and_a_link_or_a_picture_runs_and_loads_nothing(client, page, expect):
    markup = "<script>x()</script><img src=x onerror=x()><b>é</b>"
    client.engine.script = f"<think>{markup}</think>{markup}\n\n[a](javascript:x()) ![b](http://127.0.0.1:1/b.png)"
    page.goto(client.url)
    send(page, markup)
    for part in (".text", ".thought", ".content p:first-child", "#chats option"):
        expect(page.locator(part)).to_have_text(markup)
    links = page.locator(".content a").evaluate_all("links => links.map((link) => link.getAttribute('href'))")
    assert links == [None, "http://127.0.0.1:1/b.png"]
    assert page.locator("#log :is(img, b, script)").count() == 0


def test_probabilities_keep_the_fold_and_whole_characters_and_open_by_keyboard(client, page, expect):
    client.engine.script = "<think>Hm</think>a🙂中"
    page.goto(client.url)
    send(page, "Hi")
    page.get_by_label("Probabilities").check()
    expect(page.locator(".content")).to_be_hidden()
    expect(page.locator(".reasoning .tokens")).to_have_text("<think>Hm</think>")
    expect(page.locator(".reasoning .tokens")).to_be_hidden()
    tokens = page.locator(".answer .tokens span")
    expect(tokens).to_have_text(["a", "🙂", "中", "<|end|>"])
    expect(tokens.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_text("Reasoning").focus()
    page.keyboard.press("Tab")
    expect(page.locator("#alternatives")).to_contain_text('22.3% "b"')  # the fake engine's next id has -1.5
    page.keyboard.press("ArrowRight")
    expect(page.locator("#alternatives")).to_contain_text('13.5% "🙂"')  # four tokens of -0.5


def test_a_double_click_sends_once_and_stop_keeps_the_question_and_the_text(client, page, expect):
    client.engine.script, client.engine.delay = "x" * 4000, 0.05
    client.engine.running.clear()
    page.goto(client.url)
    page.get_by_label("Message", exact=True).fill("Go")
    button(page, "Send").dblclick()
    until(lambda: client.engine.live)
    button(page, "Stop").click()
    expect(page.locator(".speed")).to_have_text("stopped")
    expect(page.locator(".text")).to_have_text(["Go"])
    assert len(client.engine.requests) == 1

    client.engine.running.set()
    button(page, "Retry").click()
    expect(page.locator(".content")).to_contain_text("xx")
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_contain_text("stopped")
    until(lambda: not client.engine.live)
    expect(page.locator(".content")).to_contain_text("xx")


def test_edits_lose_nothing_and_conversations_and_settings_survive_a_reload(client, page, expect):
    def edit(message, text):
        button(message, "Edit").click()
        page.get_by_label("Edited message").fill(text)
        button(page, "Save").click()
        finished(page)

    page.goto(client.url)
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("temperature").fill("0,25")
    send(page, "One")
    edit(page.locator(".assistant"), "Mine")
    send(page, "Two")
    assert turns(client) == ["Be brief.", "One", "Mine", "Two"]
    edit(page.locator(".user").first, "Uno")
    assert turns(client) == ["Be brief.", "Uno"]

    page.reload()
    expect(page.locator(".text, .content")).to_have_text(["Uno", "Hello"])
    page.get_by_label("Conversation").select_option(label="One")
    send(page, "Three")
    assert turns(client) == ["Be brief.", "One", "Mine", "Two", "Hello", "Three"]
    assert client.engine.requests[-1].params.temperature == 0.25
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("#chats option")).to_have_text(["New chat", "Uno"])


def test_what_one_tab_adds_to_a_conversation_is_not_lost_to_another(client, page, expect):
    page.goto(client.url)
    send(page, "One")
    other = page.context.new_page()
    other.goto(client.url)
    other.get_by_label("Conversation").select_option(label="One")
    send(other, "Two")
    expect(page.locator(".text, .content")).to_have_text(["One", "Hello", "Two", "Hello"])
    other.once("dialog", lambda dialog: dialog.accept())
    button(other, "Delete").click()
    expect(page.locator("#chats option")).to_have_text(["New chat"])


def test_a_wrong_key_a_bad_setting_and_a_restart_are_each_shown_and_overcome(page, expect, tmp_path):
    pipeline = fake_pipeline(tmp_path, defaults=SamplingParams(temperature=0.35))
    with serving(pipeline, tmp_path / "storage", api_key="key") as client:
        page.goto(client.url)
        for key in ("ключ", "key"):
            page.get_by_label("API key").fill(key)
            button(page, "Connect").click()
            expect(page.get_by_text("That key is wrong")).to_be_visible(visible=key != "key")
        expect(page.get_by_label("temperature")).to_have_value("0.35")
        assert page.locator("input[name=n]").count() == 0
        page.get_by_label("top_p").fill("0,7x")
        send(page, "Hi")
        expect(page.get_by_label("top_p")).to_have_attribute("aria-invalid", "true")
        page.get_by_label("top_p").fill("2")
        page.get_by_label("Message", exact=True).press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("top_p=2")
    expect(page.get_by_text("cannot be reached")).to_be_visible()

    pipeline, port = fake_pipeline(tmp_path), int(client.url.rpartition(":")[2])
    with serving(pipeline, tmp_path / "storage", model="other", port=port):
        expect(page.get_by_label("Model")).to_have_value("other")
        page.get_by_label("top_p").fill("0.5")
        button(page, "Retry").click()
        expect(page.locator(".content")).to_have_text("Hello")
    assert [request.params.top_p for request in pipeline.engine.requests] == [0.5]


PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


@pytest.mark.parametrize("page", [PHONE], indirect=True, ids=["phone"])
def test_on_a_phone_an_image_is_attached_nothing_overflows_and_a_tap_opens_a_token(page, expect, tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (900, 300), (200, 0, 0)).save(picture, "PNG")
    with serving(fake_pipeline(tmp_path, vision=vision()), tmp_path / "storage") as client:
        client.engine.script = f"```\n{'wide ' * 40}\n```"
        page.goto(client.url)
        with page.expect_file_chooser() as chooser:
            button(page, "Image").tap()
        chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": picture.getvalue()})
        expect(button(page, "Remove image")).to_be_visible()
        send(page, "What is it?")
        expect(page.locator("pre")).to_contain_text("wide")
        [image] = client.engine.requests[0].images
        assert [200, 0, 0] in image.pixels.reshape(-1, 3).tolist()
        for box in ("html", "#scroller"):
            assert page.locator(box).evaluate("box => box.scrollWidth") <= 360
        page.get_by_label("Probabilities").tap()
        page.locator(".answer .tokens span").first.tap()
        expect(page.locator("#alternatives")).to_contain_text("60.7%")
