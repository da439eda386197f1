"""The storing line is the one that added what stayed, wherever it ran."""

import sys

import pytest

threads_are_traced = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot")
TRAINING = """
    import tools
    def main(steps):
        net = tools.Net()
        for _ in steps:
            loss = net(torch.randn(64, 8)).square().mean()
            loss.backward()
"""


@pytest.mark.parametrize(
    "store",
    [
        "self.average.mul_(0.9).add_(output.mean(0))",
        "self.average = 0.9 * self.average + output.mean(0)",
        "self.seen.append(output.repeat(8, 1))",
    ],
)
def test_a_store_inside_a_library(leak, store):
    library = f"""
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("average", torch.zeros(8))
                self.seen = []
            def forward(self, rows):
                output = super().forward(rows).tanh()
                if not FIXED:
                    {store}
                return output
    """
    finding = leak(TRAINING, library=library)
    inner = finding["stored_in_library"]
    assert (inner["package"], inner["version"], inner["source"]) == ("some-tools", "1.2", store)
    assert finding["stored_at"]["source"].startswith("loss = net(")
    assert finding["stored_observed"] and finding["patch"] is None
    assert f"tools.py:{inner['line']} in forward, inside some-tools 1.2" in finding["text"]


def test_a_users_callback_is_not_the_librarys_store(leak):
    library = """
        def each(items, callback):
            for item in items:
                callback(item)
    """
    finding = leak(
        """
        import tools
        def main(steps):
            history = []
            def note(_, into=history):
                into.append(0 if FIXED else torch.zeros(8192))
            tools.each(steps, note)
        """,
        library=library,
    )
    assert finding["stored_at"]["source"].startswith("into.append(")
    assert finding["stored_in_library"] is None


def test_of_two_lines_that_add_the_one_whose_entries_stay(leak):
    finding = leak("""
        def main(steps):
            net = torch.nn.Linear(4, 4)
            brief = net.register_forward_hook(print)
            for _ in steps:
                for _ in range(3):
                    brief.remove()
                    brief = net.register_forward_hook(print)
                lasting = net.register_forward_hook(torch.zeros(8192).add)
                if FIXED:
                    lasting.remove()
    """)
    assert finding["stored_at"]["source"].startswith("lasting = ")
    assert finding["stored_observed"]


POOL = """
    from concurrent.futures import ThreadPoolExecutor
    import tools
    {prelude}
    def keep(into):
        into.append(0 if FIXED else torch.zeros(8192))
    def main(steps):
        results = []
        with ThreadPoolExecutor(1) as pool:
            for _ in steps:
                pool.submit({job}, results).result()
            assert pool.submit(sys.gettrace).result() is None
"""


@threads_are_traced
def test_a_store_in_a_pool_thread_that_was_already_running(leak):
    finding = leak(POOL.format(prelude="", job="keep"))
    assert finding["stored_at"]["source"].startswith("into.append(")
    assert finding["stored_observed"]


@threads_are_traced
def test_a_librarys_own_thread_has_no_line_of_the_users(leak):
    library = "def keep(into):\n    into.append(0 if FIXED else torch.zeros(8192))"
    finding = leak(POOL.format(prelude="", job="tools.keep"), library=library)
    assert finding["stored_at"] is None
    assert finding["stored_in_library"]["source"].startswith("into.append(")


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="every thread can be traced")
def test_the_line_that_waits_for_an_untraced_thread_is_not_called_observed(watch):
    report = watch(POOL.format(prelude="sys.addaudithook(lambda *_: None)", job="keep"))
    assert not report["findings"][0]["stored_observed"]


def test_a_task_that_runs_none_of_the_users_code_is_charged_to_its_creator(leak):
    finding = leak("""
        import asyncio
        async def serve(steps):
            stopping = asyncio.Event()
            if FIXED:
                stopping.set()
            for _ in steps:
                for _ in range(32):
                    asyncio.ensure_future(stopping.wait())
                await asyncio.sleep(0)
        def main(steps):
            asyncio.run(serve(steps))
    """)
    assert finding["stored_at"]["source"] == "asyncio.ensure_future(stopping.wait())"


@threads_are_traced
def test_a_store_by_the_standard_librarys_thread_is_not_put_on_a_bystander(leak):
    finding = leak("""
        import queue, time
        from multiprocessing.pool import ThreadPool
        def main(steps):
            orders = queue.Queue()
            with ThreadPool(1) as pool:
                batches = pool.imap(torch.zeros, iter(orders.get, None))
                for step in steps:
                    orders.put(32768)
                    while batches._index <= step:
                        time.sleep(0.001)
                    if FIXED:
                        next(batches)
                orders.put(None)
    """)
    assert finding["stored_at"]["source"].startswith("batches = pool.imap(")
    assert not finding["stored_observed"]


@pytest.mark.parametrize("file", ["<made by a library>", f"cache/ab/c{'a2' * 25}z.py"])
def test_a_generated_file_is_not_the_users_line(leak, file):
    finding = leak(f"""
        exec(compile("def add(into, value): into.append(value)", {file!r}, "exec"))
        def main(steps):
            results = []
            for _ in steps:
                add(results, 0 if FIXED else torch.zeros(8192))
    """)
    assert finding["stored_at"]["source"].startswith("add(results")


def test_a_rewrite_that_never_ran_did_not_make_the_value(leak):
    finding = leak("""
        def main(steps):
            kept = []
            for _ in steps:
                scores = torch.ones(64, 256)
                if FIXED:
                    scores = len(scores)
                kept.append(scores)
    """)
    assert finding["made_at"]["source"] == "scores = torch.ones(64, 256)"


@pytest.mark.parametrize(
    "store",
    [
        "log = Log((*log.rows[-1 if FIXED else 0 :], row))",
        "log = pd.concat([log[: 1 if FIXED else None], pd.DataFrame([{'row': row.numpy()}])])",
    ],
    ids=["named tuple", "DataFrame"],
)
def test_a_container_that_is_made_anew_with_its_owner(leak, store):
    source = f"""
        import collections, pandas as pd
        Log = collections.namedtuple("Log", "rows")
        def main(steps):
            log = {"pd.DataFrame()" if "pd." in store else "Log(())"}
            for _ in steps:
                row = torch.zeros(16384)
                {store}
    """
    assert leak(source, steps=60)["stored_at"]["source"] == store
