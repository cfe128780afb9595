"""What `optimize` says of its work: on the terminal, in files, and in a browser."""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import onnx.parser
import pytest
from conftest import ROOT, solder, solder_json
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

TOOLS = ROOT / ".conda-browser"
HEAD = '<ir_version: 10, opset_import: ["" : 20]>'
NASTY = '</script><img src=x onerror="document.title=1">&amp;\\"\x1b[2J\n\u202e'
SHOWN = r'</script><img src=x onerror="document.title=1">&amp;\"\x1b[2J\x0a\u202e'
WRONG_RULE = "wrong (x) => (y) { y = Gelu(x) } other (x) => (y) { y = Relu(x) }"


def write_layers(count, name="h"):
    """Five nodes each. The last one's activation is an output too."""
    layer = "n{0} = LayerNormalization(x{0}, s) z{0} = MatMul(n{0}, w) h{0} = Gelu(z{0}) "
    layer += "o{0} = MatMul(h{0}, w) x{1} = Add(o{0}, x{0}) "
    nodes = "".join(layer.format(i, i + 1) for i in range(count))
    outputs = f"float[N,4] x{count}, float[N,4] h{count - 1}"
    inputs = "float[N,4] x0, float[4,4] w, float[4] s"
    model = onnx.parser.parse_model(f"{HEAD} g ({inputs}) => ({outputs}) {{ {nodes} }}")
    hidden = f"h{count - 1}"
    new = f"{name}{count - 1}"
    model.graph.output[1].name = new
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if old == hidden else old for old in names]
    onnx.save(model, "m.onnx")


@pytest.fixture(scope="module")
def browser():
    if not TOOLS.exists():
        pytest.skip("./dev test installs a browser")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = str(TOOLS / "bin/FirefoxApp/firefox")
    env = {**os.environ, "LD_LIBRARY_PATH": str(TOOLS / "lib")}
    service = webdriver.FirefoxService(str(TOOLS / "bin/geckodriver"), env=env)
    with webdriver.Firefox(options, service) as driver:
        yield driver


def page(browser, *flags, status=0):
    solder("optimize", "m.onnx", "-o", "o.onnx", "--report", "r.html", *flags, status=status)
    browser.get(Path("r.html").resolve().as_uri())
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


def opened(browser, find, index=0):
    find("#rewrites summary")[index].click()
    WebDriverWait(browser, 30).until(lambda _: find("#rewrites svg"))


def test_the_page_of_a_large_model(browser):
    write_layers(1000)
    find = page(browser, "--no-verify")
    assert find("h1")[0].text == "m.onnx: 5000 → 1002 nodes"
    assert "FusedFeedForward 999" in find("#fused")[0].text
    assert "'h999' is also a graph output" in find("#misses")[0].text
    assert "MatMul 2000 0" in find("#ops")[0].text
    assert len(find("*")) < 200

    assert find("#rewrites summary")[0].text.startswith(
        "999 \N{MULTIPLICATION SIGN} fused_feedforward"
    )
    opened(browser, find)
    Select(find("select")[0]).select_by_index(998)
    before, after = (
        [text.text for text in figure.find_elements(By.TAG_NAME, "text")]
        for figure in find("figure")
    )
    assert {"LayerNormalization", "Linear", "Gelu", "Add", "h0"} <= set(before)
    assert {"FusedFeedForward", "x0", "x1"} <= set(after)
    find("input")[0].send_keys("h512")
    assert find("#rewrites summary")[0].text.startswith("1 ")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_names_stay_text(browser):
    write_layers(2, NASTY)
    find = page(browser)
    opened(browser, find, 1)
    assert SHOWN in find("#misses")[0].text
    assert find("#verdict")[0].text.startswith("Verified")
    assert browser.title == "Solder: m.onnx"
    assert not find("img")
    for command in (
        ["optimize", "m.onnx", "-o", "o.onnx", "--explain"],
        ["show", "m.onnx", "--text"],
    ):
        assert SHOWN in solder(*command).stdout


def test_a_wrong_rule_is_named_and_reproduced(browser):
    write_layers(3)
    Path("r.rules").write_text(WRONG_RULE)
    told = solder_json("optimize", "m.onnx", "-o", "o.onnx", "--rules", "r.rules", status=1)
    assert not Path("o.onnx").exists()
    culprit = told["culprit"]
    assert (culprit["pass"], culprit["nodes"]) == ("wrong", ["Gelu node 'h2'"])
    assert culprit["largest_difference"] > 0.01
    assert solder_json("show", culprit["reproducer"])["ops"] == {"Gelu": 1}
    solder("optimize", culprit["reproducer"], "-o", "again.onnx", "--rules", "r.rules", status=1)
    solder("optimize", culprit["reproducer"], "-o", "again.onnx")
    verdict = page(browser, "--rules", "r.rules", status=1)("#verdict.differ")[0].text
    assert "Gelu node 'h2'" in verdict
    assert "o.repro2.onnx" in verdict


def test_explain_keep_and_dump():
    write_layers(30)
    flags = ["--explain", "--keep", "h?", "--dump", "steps"]
    lines = solder("optimize", "m.onnx", "-o", "o.onnx", *flags).stdout.splitlines()
    assert [line for line in lines if line.startswith("not fused")][:2] == [
        "not fused: Gelu node 'h0' is kept (feed_forward at Add node 'x1', and 9 more like it)",
        "not fused: 'h29' is also a graph output (feed_forward at Add node 'x30')",
    ]
    assert solder_json("show", "o.onnx")["ops"]["Gelu"] == 10
    dumps = sorted(Path("steps").iterdir())
    assert dumps[0].read_text().partition("\n")[2] == solder("show", "m.onnx", "--text").stdout
    first = next(file for file in dumps if "FusedFeedForward" in file.read_text())
    assert first.name.endswith("-fused_feedforward.txt")


def test_dot():
    write_layers(1, NASTY)
    text = solder("show", "m.onnx", "--dot").stdout
    assert text.count(" -> ") == 11
    if not TOOLS.exists():
        pytest.skip("./dev test installs Graphviz")
    drawing = subprocess.check_output([TOOLS / "bin/dot", "-Tsvg"], input=text.encode())
    assert f"{SHOWN}0" in ElementTree.fromstring(drawing).itertext()
    assert "digraph" in solder_json("show", ROOT / "models/bert-tiny.onnx", "--dot")["dot"]


def test_the_loss_curve(browser):
    folder = ROOT / "models/bert-tiny-mlm"
    data = ["--data", folder / "test_data_set_0", "--eval", folder / "test_data_set_0"]
    solder("train", folder / "model.onnx", *data, "--steps", 7, "--lr", 0.1, "--report", "r.html")
    browser.get(Path("r.html").resolve().as_uri())
    points = browser.find_element(By.TAG_NAME, "polyline").get_attribute("points").split()
    heights = [float(point.split(",")[1]) for point in points]
    assert len(heights) == 7
    assert heights[0] < heights[-1]
    assert len(browser.find_elements(By.TAG_NAME, "circle")) == 2
    assert "%" in browser.find_element(By.ID, "held-out").text


def test_a_plan_draws_its_time_and_memory(browser):
    write_layers(3, NASTY)
    plan = solder_json("plan", "m.onnx", "--shape", "x0=4096x4", "--report", "r.html")
    browser.get(Path("r.html").resolve().as_uri())
    assert f"{len(plan['launches'])} launches" in browser.find_element(By.TAG_NAME, "h1").text
    shares = browser.find_elements(By.CSS_SELECTOR, "#time meter")
    assert sum(float(share.get_attribute("value")) for share in shares) == pytest.approx(1)
    assert "arena" in browser.find_element(By.CSS_SELECTOR, "#memory table").text
    assert browser.find_element(By.CSS_SELECTOR, "#memory polygon").size["height"] > 100
    assert not browser.find_elements(By.TAG_NAME, "img")
