import subprocess
import sys


def test_the_backends_import_without_torch():
    script = "import sys, tidemill.engine.servers; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
