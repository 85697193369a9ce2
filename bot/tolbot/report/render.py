"""Renders a report in any format. Each renderer is imported only when it is asked for."""

from typing import Literal

import msgspec

from tolbot.model.findings import Report

Format = Literal["text", "json", "markdown", "html"]


def render(report: Report, format: Format) -> str:
    match format:
        case "json":
            return msgspec.json.format(msgspec.json.encode(report)).decode() + "\n"
        case "markdown":
            from tolbot.report.markdown import render_markdown

            return render_markdown(report)
        case "html":
            from tolbot.report.html import render_html

            return render_html(report)
        case "text":
            from tolbot.report.terminal import render_text

            return render_text(report)
