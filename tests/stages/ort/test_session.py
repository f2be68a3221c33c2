import numpy as np
import psutil

from duplex.memory import give_back_memory
from duplex_stages.options import ModelConfig
from duplex_stages.ort.builder import building
from duplex_stages.ort.session import ElasticSession, open_session
from duplex_stages.sleep.parts import put_to_sleep


def test_a_lane_leaves_the_spare_threads_idle_and_gives_the_same_result(tmp_path):
    weight = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    with building(tmp_path / "model.onnx") as graph:
        graph.output("y", graph.op("MatMul", graph.input("x", np.float32, "rows", 1024), weight))

    def ticks():
        return {each.id: each.user_time for each in psutil.Process().threads()}

    others = set(ticks())
    elastic = ElasticSession(tmp_path / "model.onnx", ModelConfig(kind="", model="", lanes=2))

    def pool_works(alone):
        elastic.use_threads(alone=alone)
        before = ticks()
        for _ in range(10):
            [product] = elastic.session.run(None, {"x": weight})
        np.testing.assert_allclose(product, weight @ weight, atol=1e-3)
        return sum(at - before[each] for each, at in ticks().items() if each in pool) > 0.015

    pool = set(ticks()) - others
    assert [pool_works(alone) for alone in (True, False, True, False)] == [True, False, True, False]


def test_a_session_sleeps_without_the_room_of_its_largest_run(tmp_path, capfd):
    with building(tmp_path / "model.onnx") as graph:
        x, ones = graph.input("x", np.float32, "rows", 1), np.ones((1, 4096), np.float32)
        graph.output("y", graph.op("ReduceSum", graph.op("MatMul", x, ones)))
    session = open_session(tmp_path / "model.onnx", "cpu", 1)

    def total(rows):
        return session.run(None, {"x": np.ones((rows, 1), np.float32)})[0].item()

    def resident():
        give_back_memory()
        return psutil.Process().memory_info().rss

    assert [total(1), total(4096)] == [1 << 12, 1 << 24]
    awake = resident()
    with put_to_sleep(session):
        assert resident() < awake - (48 << 20)
    assert total(2) == 1 << 13
    assert not capfd.readouterr().err
