import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_both_packages_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    for source in ROOT / "converter", ROOT / "passes":
        wanted = [*source.rglob("*.py"), *source.glob("*/py.typed"), *source.glob("*/cli/page/*.*")]
        assert all((tmp_path / "site" / path.relative_to(source)).exists() for path in wanted)
    script = "import prelite.cli.main as m; print(m.__file__); m.main(['--version'])"
    shown = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )
    assert shown.startswith(str(tmp_path))
    assert shown.endswith(f"prelite {wheel.name.split('-')[1]}\n")
