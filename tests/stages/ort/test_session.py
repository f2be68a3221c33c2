import numpy as np
import psutil

from duplex_stages.options import ModelConfig
from duplex_stages.ort.builder import building
from duplex_stages.ort.session import ElasticSession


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
