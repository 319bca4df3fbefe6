"""Drives the page in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from support import normal, parse, run

from onnx_autodiff import Trainer
from onnx_autodiff.cli.main import main

NAMES = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"]
CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
if not CHROMIUM:
    pytest.skip("Chromium is not on PATH, and $CHROMIUM does not name it", allow_module_level=True)
if not shutil.which("npm"):
    pytest.skip("Node.js and npm are not on PATH", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.web
expect = playwright.expect

# A GPU in software, and no time spent on optimising WebAssembly that runs for seconds.
CHROMIUM_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--js-flags=--liftoff-only"]
# The page reads this 7, with its hook, as another digit until it is trained. Points are shares of the pad.
HOOKED_SEVEN = [(0.26, 0.32), (0.28, 0.16), (0.72, 0.16), (0.66, 0.86)]
SEED_RANDOM = "{ let seed = 1; Math.random = () => (seed = (seed * 48271) % 2147483647) / 2147483647; }"
SKIP_FRAMES = """{  // Ten steps a frame, since painting in software costs more than a step.
  const request = requestAnimationFrame;
  let calls = 0;
  window.requestAnimationFrame = (callback) => (++calls % 10 ? setTimeout(callback) : request(callback));
}"""
RECORD_TEN_STEPS = """async () => {
  const { Trainer } = await import("./loop.js");
  const step = Trainer.prototype.step;
  window.steps = [];
  Trainer.prototype.step = async function (batch) {
    const loss = await step.call(this, batch);
    steps.push({ loss, image: [...batch.image.data], labels: Array.from(batch.logits_target.data, Number) });
    if (steps.length === 10) Trainer.prototype.step = step;
    return loss;
  };
}"""
TRAIN_ANOTHER_STEP = """async ({ x, y, provider }) => {
  const [{ Trainer }, { Tensor }] = await Promise.all([import("./loop.js"), import("onnxruntime-web/wasm")]);
  const bytes = async (url) => (await fetch(url)).arrayBuffer();
  const files = await Promise.all(["other.onnx", "other.onnx.safetensors"].map(bytes));
  const trainer = await Trainer.create(...files, { executionProviders: [provider], logSeverityLevel: 3 });
  const matrix = (rows) => new Tensor("float32", rows.flat(), [rows.length, rows[0].length]);
  const batch = { x: matrix(x), y_target: matrix(y), learning_rate: new Tensor("float32", [0.1], []) };
  const losses = [];
  const weights = [];
  while (losses.length < 8) {
    losses.push((await Promise.all([trainer.step(batch), trainer.evaluate(batch)]))[0]);
    weights.push(trainer.state.w);
  }
  const locations = weights.slice(-2).map((w) => w.location);
  const saved = await trainer.readState();
  losses.push(await trainer.step(batch));

  const overtaken = trainer.step(batch);
  trainer.state = trainer.initialState();
  losses.push(await overtaken);
  const reset = await trainer.step(batch);
  trainer.state = saved;
  return { losses, locations, reset, resumed: await trainer.step(batch) };
}"""


@pytest.fixture(scope="module")
def site(pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, pytestconfig.rootpath / "examples/web/build.py", folder], check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    shutil.rmtree(folder)  # pytest would keep 150 MB of packages.


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def visit(browser, site):
    """One loaded page, with all that it has requested and complained of. WebGPU fails to start in it."""
    page, requests, errors = browser.new_page(has_touch=True), [], []
    page.context.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.add_init_script(SEED_RANDOM)
    page.add_init_script(SKIP_FRAMES)
    page.route("**/step.gpu.onnx", lambda route: route.fulfill(body=b""), times=1)
    page.goto(site.url)
    page.wait_for_selector("#train:enabled, #error:visible")
    return SimpleNamespace(page=page, requests=requests, errors=errors)


@pytest.fixture
def page(visit, site):
    assert visit.errors == []
    visit.page.keyboard.press("Escape")
    yield visit.page
    assert visit.errors == []
    assert [url for url in visit.requests if not url.removeprefix("blob:").startswith(site.url)] == []


def on_pad(page, points):
    page.locator("#pad").scroll_into_view_if_needed()
    box = page.locator("#pad").bounding_box()
    return [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in points]


def draw(page, points):
    first, *rest = on_pad(page, points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=3)
    page.mouse.up()


def seen_image(page):
    rgba = page.evaluate(
        "[...document.getElementById('preview').getContext('2d').getImageData(0, 0, 8, 8).data]"
    )
    return np.float32(rgba[3::4]).reshape(1, 1, 8, 8) / 255


def classify(path, images):
    return run(onnx.load(path), {"image": images})["logits"].argmax(axis=1)


def wait_for_ten_steps(page):
    page.locator("#steps").filter(has_text=re.compile(r"\d\d")).wait_for()


def compare_ten_steps(page, step_path, rtol):
    """Replay the page's batches in Python. Training amplifies the runtimes' rounding on some of them."""
    steps, trainer = page.evaluate("steps"), Trainer(step_path, threads=1)
    batches = [
        {"image": np.float32(step["image"]).reshape(-1, 1, 8, 8), "logits_target": np.int64(step["labels"])}
        for step in steps
    ]
    in_python = [trainer.step(batch)["loss"] for batch in batches]
    assert len(in_python) == 10
    np.testing.assert_allclose([step["loss"] for step in steps], in_python, rtol=rtol)
    return in_python


def export_download(page, site, fixtures):
    """Make tuned.onnx from the page's state, and return its accuracy."""
    with page.expect_download() as download:
        page.click("#download")
    state = download.value.suggested_filename
    download.value.save_as(state)
    assert load_file(state).keys() == Trainer(site.folder / "step.onnx", threads=1).state.keys()
    assert main(["export", str(fixtures / "digits.onnx"), "--state", state, "-o", "tuned.onnx"]) == 0
    held_out = np.load(fixtures / "digits_held_out.npz")
    accuracy = np.mean(classify("tuned.onnx", held_out["image"]) == held_out["logits_target"])
    assert page.inner_text("#accuracy") == f"{accuracy:.1%}"
    return accuracy


def test_drawing_training_and_downloading(page, site, examples):
    fixtures = examples.parent / "fixtures"
    expect(page.locator("#accuracy")).to_have_text("85.6%")
    expect(page.locator("#backend")).to_have_text("on WebAssembly (WebGPU failed)")
    expect(page.get_by_text("Draw a digit here")).to_be_visible()
    draw(page, HOOKED_SEVEN)
    expect(page.get_by_text("Training leaves out your drawing")).to_be_visible()
    page.locator("#labels").get_by_role("button", name="7").click()
    expect(page.locator("#drawn-right")).to_have_text("0 of 1")
    expect(page.get_by_text("Training leaves out your drawing")).to_be_hidden()

    page.evaluate(RECORD_TEN_STEPS)
    page.click("#train")
    page.wait_for_selector("#train:text('Train more')", timeout=120_000)
    expect(page.locator("#guess")).to_have_text("7")
    expect(page.locator("#drawn-right")).to_have_text("1 of 1")

    losses = compare_ten_steps(page, site.folder / "step.onnx", rtol=1e-4)
    assert float(page.inner_text("#loss")) < np.mean(losses) / 3
    assert export_download(page, site, fixtures) > 0.93
    assert classify("tuned.onnx", seen_image(page)) == 7

    page.click("#reset")
    expect(page.locator("#accuracy")).to_have_text("85.6%")
    expect(page.locator("#drawn-right")).to_have_text("0 of 1")
    page.get_by_label("Remove this drawing").click()
    expect(page.locator("#drawn-before")).to_have_text("none yet")


@pytest.mark.slow
def test_the_page_trains_on_webgpu(browser, site, examples):
    page = browser.new_page()
    page.set_default_timeout(300_000)  # The GPU is software.
    page.add_init_script(SEED_RANDOM)
    page.goto(site.url)
    page.wait_for_selector("#train:enabled, #error:visible")
    assert page.inner_text("#backend") == "on WebGPU"
    assert page.inner_text("#accuracy") == "85.6%"
    draw(page, HOOKED_SEVEN)
    page.keyboard.press("7")
    page.evaluate(RECORD_TEN_STEPS)
    page.click("#train")
    wait_for_ten_steps(page)
    page.click("#train")
    page.wait_for_selector("#train:text('Train more')")

    compare_ten_steps(page, site.folder / "step.gpu.onnx", rtol=1e-3)
    assert export_download(page, site, examples.parent / "fixtures") > 0.87
    page.click("#reset")
    page.wait_for_selector("#accuracy:text('85.6%')")
    assert page.is_hidden("#error")
    page.close()


def test_a_small_digit_in_a_corner_fills_the_image_like_a_large_one(page, examples):
    draw(page, HOOKED_SEVEN)
    large = seen_image(page)
    page.click("#clear")
    draw(page, [(x / 2, y / 2) for x, y in HOOKED_SEVEN])
    np.testing.assert_allclose(seen_image(page), large, atol=0.15)
    ink = np.load(examples.parent / "fixtures/digits_train.npz")["image"].sum(axis=(1, 2, 3))
    assert ink.min() < large.sum() < ink.max()


def test_the_keyboard_draws(page):
    page.focus("#pad")
    for key in ["Space", *["ArrowUp"] * 5, "Space", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator("#guess")).to_have_text("1")


def test_a_finger_draws_quickly_and_taps_a_label_at_once(page):
    send = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
    first, *rest = on_pad(page, [(0.5, y) for y in np.linspace(0.1, 0.9, 6)])
    box = page.locator("#labels").get_by_role("button", name="1").bounding_box()
    stroke = [("touchStart", first), *[("touchMove", point) for point in rest], ("touchEnd", None)]
    tap = [("touchStart", (box["x"] + 10, box["y"] + 10)), ("touchEnd", None)]
    for events in stroke, tap:
        start = time.time()  # The stamps make the stroke a quick one, however slow the machine is.
        for i, (kind, point) in enumerate(events):
            points = [{"x": point[0], "y": point[1]}] if point else []
            send({"type": kind, "touchPoints": points, "timestamp": start + i / 100})
    expect(page.locator("#drawn-right")).to_have_text("1 of 1")
    assert seen_image(page)[0, 0, :, 3].min() > 0.5  # A line, where a dot would mean that the page scrolled.
    page.get_by_label("Remove this drawing").click()


def test_a_double_click_counts_once(page):
    for digit in "17":
        draw(page, HOOKED_SEVEN)
        page.keyboard.press(digit)
    page.get_by_label("Remove this drawing").first.dblclick()
    expect(page.locator("#drawings li")).to_have_count(1)
    page.get_by_label("Remove this drawing").click()

    page.dblclick("#train")
    wait_for_ten_steps(page)
    page.click("#reset")
    expect(page.locator("#train")).to_have_text("Train")
    expect(page.locator("#steps")).to_have_text("after 0 steps")


@pytest.mark.parametrize(("width", "height"), [(667, 320), (320, 568)])
def test_the_pad_and_its_labels_fit_a_phone(page, request, width, height):
    request.addfinalizer(partial(page.set_viewport_size, page.viewport_size))
    page.set_viewport_size({"width": width, "height": height})
    pad, label = (page.locator(name).last.bounding_box() for name in ["#pad", "#labels button"])
    assert max(pad["y"] + pad["height"], label["y"] + label["height"]) - pad["y"] < height
    assert min(label["width"], label["height"]) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_the_loop_trains_another_model(page, site, provider, tmp_path):
    source = """regressor (float[N, 3] x) => (float[N, 2] y) <float[3, 2] w = {1, -2, 0.5, 3, -1, 0.25}> {
        h = MatMul(x, w)
        y = Tanh(h)
    }"""
    onnx.save(parse(source), tmp_path / "source.onnx")
    step = site.folder / "other.onnx"
    flags = "--loss mse --optimizer sgd,momentum=0.9 --clip-norm 1 --accumulate 2 --weights inputs --no-check"
    flags += " --tune gpu" if provider == "webgpu" else ""
    assert main([str(tmp_path / "source.onnx"), "-o", str(step), *flags.split()]) == 0
    x, y, trainer = normal(5, 3), normal(5, 2), Trainer(step, threads=1)
    in_python = [trainer.step({"x": x, "y_target": y, "learning_rate": 0.1})["loss"] for _ in range(10)]
    got = page.evaluate(TRAIN_ANOTHER_STEP, {"x": x.tolist(), "y": y.tolist(), "provider": provider})
    rtol = 1e-3 if provider == "webgpu" else 1e-5  # A shader's tanh is approximate.
    np.testing.assert_allclose(got["losses"], in_python, rtol=rtol)
    assert got["losses"][-1] < got["losses"][0]
    assert (got["reset"], got["resumed"]) == (got["losses"][0], got["losses"][8])
    # The GPU keeps the latest weights, and frees those before.
    assert got["locations"] == (["none", "gpu-buffer"] if provider == "webgpu" else ["cpu", "cpu"])


def test_onnxruntime_web_cannot_override_an_initializer(page, site):
    """That is why the step is compiled with --weights inputs."""
    model = parse("scale (float[1] w) => (float[1] y) <float[1] w = {2}> { y = Neg(w) }")
    onnx.save(model, site.folder / "scale.onnx")
    with pytest.raises(playwright.Error, match="invalid input 'w'"):
        page.evaluate("""async () => {
          const { InferenceSession, Tensor } = await import("onnxruntime-web/wasm");
          const session = await InferenceSession.create("scale.onnx", { logSeverityLevel: 3 });
          await session.run({ w: new Tensor("float32", [3]) });
        }""")


def test_a_missing_file_is_reported_on_the_page(browser, site):
    page = browser.new_page()
    page.add_init_script("delete Navigator.prototype.gpu")  # So it goes straight to the step for WebAssembly.
    page.route("**/step.onnx", lambda route: route.fulfill(status=404))
    page.goto(site.url)
    expect(page.get_by_role("alert")).to_contain_text("Cannot load step.onnx: status 404", timeout=30_000)
    expect(page.locator("#train")).to_be_disabled()
    expect(page.get_by_text("Draw a digit here")).to_be_hidden()
