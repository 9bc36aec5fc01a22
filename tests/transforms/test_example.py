import pathlib
import re
import runpy


def test_the_example_runs(capsys):
    runpy.run_path(pathlib.Path(__file__).parents[2] / "examples/transform.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert 0 < float(re.search(r"from the original: (\S+)", printed)[1]) < 0.05
    assert "# QuickGelu" in printed and "torch.sigmoid" in printed and "gelu(" not in printed
    original, quantized = (int(n.replace(",", "")) for n in re.findall(r"(\S+) bytes", printed))
    assert quantized < original / 3
    assert "NaN in the backward of `square`" in printed
