import csv
import json

import pytest

import leakscope

EXAMPLES = {
    "lightning": (80, "model.errors[*]", "self.errors.append(", 5 * 16 * 1024 * 4 / 10),
    "transformers": (60, "trainer.history[*]", "self.history.append(", 8 * 16 * 256 * 4),
}


def events(python, kind):
    found = leakscope.load(python.folder / "run.leaks")._diagnosis.events
    return [(event.step, event.text) for event in found if event.kind == kind]


def with_callback(python, name, old, new, repaired=False):
    """One of the unedited programs, given the callback."""
    source = (python.folder / python.program(name, repaired)).read_text()
    assert source.count(old) == 1
    host = name.partition("_")[0]
    start = f"from leakscope.integrations.{host} import LeakscopeCallback\n"
    return python.write(start + "watcher = LeakscopeCallback()\n" + source.replace(old, new))


@pytest.mark.parametrize("host", EXAMPLES)
def test_the_example_leaks(python, examples, host):
    steps, holder, line, stored = EXAMPLES[host]
    python(python.write((examples / f"{host}_callback.py").read_text()))
    python.assert_leak(holder, line, stored, steps, tolerance=0.1)


@pytest.mark.parametrize("host", EXAMPLES)
def test_the_fixed_example_is_clean(python, examples, host):
    python(examples / f"{host}_callback.py", "--fixed")
    python.assert_clean(EXAMPLES[host][0])


def test_lightning_gives_epochs_phases_and_a_logger(python):
    new = "callbacks=[watcher], logger=L.pytorch.loggers.CSVLogger('logs'), max_epochs=4"
    python(with_callback(python, "lightning_fit", "max_epochs=4", new, repaired=True))
    python.assert_clean(steps=80)
    assert [step for step, _ in events(python, "epoch")] == [20, 40, 60, 80]
    assert events(python, "phase")[:3] == [(0, "training"), (20, "validation"), (20, "training")]

    [log] = python.folder.glob("logs/**/metrics.csv")
    rows = list(csv.DictReader(log.read_text().splitlines()))
    ours = {row["step"]: int(row["leakscope/cpu.heap"]) for row in rows if row["leakscope/cpu.rss"]}
    assert list(ours) == [row["step"] for row in rows if row["loss_step"]]
    assert ours["39"] - ours["24"] == pytest.approx(15 * 16 * 1024 * 4, rel=0.2)


@pytest.mark.parametrize("repaired", [False, True])
def test_a_single_epoch_is_judged_by_what_its_end_clears(python, repaired):
    new = "callbacks=[watcher], max_epochs=1"
    python(with_callback(python, "lightning_fit", "max_epochs=4", new, repaired))
    if repaired:
        python.assert_clean(steps=20)
    else:
        python.assert_leak("model.outputs[*]", "# stores", 16 * 1024 * 4, steps=20)


def test_lightning_failure_is_recorded_and_the_callback_can_be_pickled(python):
    new = """
import pickle
class Fails(L.Callback):
    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            print(type(pickle.loads(pickle.dumps(watcher))).__name__, repr(watcher.report))
            raise KeyError("no such class")
trainer = L.Trainer(callbacks=[watcher, Fails()], """
    python(with_callback(python, "lightning_fit", "trainer = L.Trainer(", new), status=1)
    assert "LeakscopeCallback <leakscope.Report" in python.stdout
    assert python.report["failure"]["kind"] == "exception"
    assert python.report["steps"] == 20


def test_transformers_gives_epochs_phases_and_earlier_loggers_the_series(python):
    new = """
    import json, transformers
    class Logger(transformers.TrainerCallback):  # where those of report_to stand: before ours
        def on_train_begin(self, *_, **__):
            self.rows = []
        def on_log(self, *_, logs, **__):
            self.rows.append(dict(logs))
    trainer.add_callback(logger := Logger())
    trainer.add_callback(watcher)
    trainer.train()
    print(json.dumps([logger.rows, trainer.state.log_history]))
"""
    old = "    trainer.train()\n"
    python(with_callback(python, "transformers_train", old, new, repaired=True))
    python.assert_clean(steps=60)
    assert [step for step, _ in events(python, "epoch")] == [20, 40, 60]
    assert events(python, "phase")[:3] == [(0, "training"), (20, "validation"), (20, "training")]
    for rows in json.loads(python.stdout.splitlines()[-1]):
        assert sum(row.get("leakscope/cpu.rss", 0) > 2**20 for row in rows) == 60


def test_a_wrong_setting_fails_before_training(python):
    source = """
from leakscope.integrations.lightning import LeakscopeCallback
LeakscopeCallback(snapshots_every=5)
"""
    python(python.write(source), status=1)
    assert "the nearest known one is 'snapshot_every'" in python.stderr


def test_a_plain_loop_marks_its_own_epochs(python, examples):
    python(examples / "plain_loop.py")
    python.assert_clean(steps=80)
    assert [step for step, _ in events(python, "epoch")] == [20, 40, 60, 80]
    assert python.stdout.count("'cpu.rss'") == 4
