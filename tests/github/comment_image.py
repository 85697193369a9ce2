"""Draws docs/images/comment.png from a real conversation, measured on the CPU. Run by `make comment-image`.

The same comment at a phone's width goes to build/comment-phone.png.
"""

import base64

import cmarkgfm

from support import attention_project as attention
from support.browser import CHROMIUM, Browser
from support.project import REPOSITORY

SETTINGS = attention.SETTINGS + '[tool.tolbot.targets.tf32-on-cpu]\ndevice = "cpu"\nmode = "emulated-tf32"\n'
LAYERS = """\
def layer_norm(x):
    variance = x.var(-1, keepdim=True, correction={correction})
    return (x - x.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt()
"""
NORM_TEST = """\
import pytest
import torch
from layers import layer_norm


@pytest.mark.parametrize("width", [64, 128, 256])
def test_layer_norm(width):
    x = torch.randn(24, width)
    actual, expected = layer_norm(x), torch.layer_norm(x, [width])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
"""
CONV_TEST = """\
import torch


def test_conv3d():
    volume, weight = torch.randn(2, 3, 6, 5, 4), torch.randn(4, 3, 2, 3, 4)
    actual, expected = torch.conv3d(volume, weight), torch.conv3d(volume.double(), weight.double()).float()
    torch.testing.assert_close(actual, expected, atol=0.005, rtol=0)
"""
# Close to how github.com sets a comment.
PAGE = """<!doctype html><meta charset="utf-8"><style>
body {{ margin: 0; box-sizing: border-box; padding: 8px; font: 14px/1.5 "Liberation Sans", sans-serif; color: #1f2328 }}
article {{ border: 1px solid #d1d9e0; border-radius: 6px }}
header {{ padding: 8px 16px; background: #f6f8fa; border-bottom: 1px solid #d1d9e0; color: #59636e }}
main {{ padding: 2px 16px; overflow-wrap: break-word }}
ul {{ padding-left: 2em }}
details {{ margin-bottom: 16px }}
table {{ border-collapse: collapse; margin-bottom: 16px }}
td, th {{ border: 1px solid #d1d9e0; padding: 6px 13px }}
tr:nth-child(2n) {{ background: #f6f8fa }}
code {{ font: 85% "Liberation Mono", monospace; padding: .2em .4em; border-radius: 6px; background: #818b981f }}
pre {{ padding: 16px; overflow: auto; background: #f6f8fa; border-radius: 6px }}
pre code {{ padding: 0; background: none }}
td details {{ margin: 0 }}
a {{ color: #0969da }}
</style><article><header><b>github-actions</b> commented</header><main>{}</main></article>"""


def test_draw(bare, hub, tmp_path):
    assert CHROMIUM, "Install Chromium, with `make browser`."
    before = {"layers.py": LAYERS.format(correction=0), "test_norm.py": NORM_TEST, "model.py": attention.MODEL}
    before["test_model.py"] = attention.bfloat16_test(0.004)
    bare.really_measure(bare.install(settings=SETTINGS, files=before), "cpu", "tf32-on-cpu")
    after = {"layers.py": LAYERS.format(correction=1), "test_model.py": attention.bfloat16_test(0.05)}
    pull = bare.open(files={**after, "test_conv.py": CONV_TEST})
    bare.really_measure(hub.run_of(pull), "cpu", "tf32-on-cpu", pull=pull)

    html = cmarkgfm.github_flavored_markdown_to_html(bare.comment(pull), cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE)
    (tmp_path / "comment.html").write_text(PAGE.format(html))
    browser = Browser(tmp_path / "profile")
    try:
        for width, name in ((896, "docs/images/comment.png"), (390, "build/comment-phone.png")):
            browser.call(
                "Emulation.setDeviceMetricsOverride", width=width, height=2000, deviceScaleFactor=1, mobile=False
            )
            browser.open(tmp_path / "comment.html")
            box = browser.value("document.body.getBoundingClientRect().toJSON()")
            image = browser.call("Page.captureScreenshot", clip={**box, "scale": 2})["data"]
            (REPOSITORY / name).parent.mkdir(exist_ok=True)
            (REPOSITORY / name).write_bytes(base64.b64decode(image))
            assert browser.value("document.querySelector('main').scrollWidth") < width - 16, "The table is too wide"
    finally:
        browser.close()
