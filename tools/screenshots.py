"""Take screenshots of the demo's pages in Chromium, and rewrite the README's image."""

import itertools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from playwright.sync_api import Browser, sync_playwright

from otelproc.cli.reporting import query_report

README_IMAGE_PATH = Path(__file__).parents[1] / "docs/images/pages.png"
_README_PAGE = "overview"
_README_VIEWPORT = {"width": 1280, "height": 840}
_THEMES = ("light", "dark")
_WIDTHS_PIXELS = (375, 1280)


@contextmanager
def serve_demo() -> Iterator[str]:
    """Yield the URL of the pages."""
    command = [Path(sys.executable).with_name("otelproc"), "demo", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            pages_line = next((line for line in demo.stdout if "pages" in line), None)
            if not pages_line:
                raise click.ClickException(f"the demo exited with status {demo.wait()}")
            yield pages_line.split()[-1]
        finally:
            demo.terminate()


def list_page_paths(base_url: str) -> dict[str, str]:
    """Return the path of each page by its file name. There is one job page for each kind of job."""
    address = base_url.removeprefix("http://").rstrip("/")
    runs = query_report("jobs", address, since="1", limit="0").iter_rows()
    job_ids = {(run["name"], run["slurm_state"] == "FAILED"): run["job"] for run in runs}
    return {
        "overview": "",
        "jobs": "jobs",
        "job-straggler": f"jobs/{job_ids['finetune-llm', False]}",
        "job-gap": f"jobs/{job_ids['pretrain-vit', False]}",
        "job-fault": f"jobs/{job_ids['lattice-qcd', True]}",
        "job-idle": f"jobs/{job_ids['jupyter', False]}",
        "job-array": f"jobs/{job_ids['fold-proteins', False].partition('_')[0]}",
        "node": "nodes/nv03",
        "node-fault": "nodes/nv05",
        "usage": "usage",
        "error": "jobs/1",
    }


def write_screenshots(browser: Browser, base_url: str, paths: dict[str, str], output_directory: Path) -> None:
    page = browser.new_page(base_url=base_url)
    for name, path in paths.items():
        response = page.goto(path)
        if response.ok == (name == "error"):
            raise click.ClickException(f"/{path} has the unexpected status {response.status}")
        for theme, width_pixels in itertools.product(_THEMES, _WIDTHS_PIXELS):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size({"width": width_pixels, "height": 800})
            page.screenshot(path=output_directory / f"{name}-{theme}-{width_pixels}.png", full_page=True)


@click.command(help=__doc__)
@click.argument("output_directory", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--readme-image", "image_path", type=Path, default=README_IMAGE_PATH, help="The README's image."
)
def main(output_directory: Path, image_path: Path) -> None:
    executable = shutil.which("chromium")
    if not executable:
        raise click.ClickException("`chromium` is not on PATH")
    with serve_demo() as base_url, sync_playwright() as playwright:
        paths = list_page_paths(base_url)
        browser = playwright.chromium.launch(executable_path=executable)
        write_screenshots(browser, base_url, paths, output_directory)
        page = browser.new_page(base_url=base_url, viewport=_README_VIEWPORT, color_scheme="light")
        page.goto(paths[_README_PAGE])
        page.screenshot(path=image_path)
    click.echo(f"Wrote {output_directory} and {image_path} ({image_path.stat().st_size // 1024} KiB).")


if __name__ == "__main__":
    main()
