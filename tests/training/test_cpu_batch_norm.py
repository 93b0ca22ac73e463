import numpy as np
import tensorflow as tf

from hvdtrain.training.cpu_batch_norm import MIN_CHANNELS, cpu_batch_norm
from tests.engines import engine_for, run_steps
from tests.jobs import small_table

EPSILON = 1e-3


def textbook(images, scale, offset, epsilon):
    mean, variance = tf.nn.moments(images, [0, 1, 2])
    count = np.prod(images.shape[:3])
    outputs = (images - mean) / tf.sqrt(variance + epsilon) * scale + offset
    return [outputs, mean, variance * count / max(count - 1, 1)]


def results_and_gradients(normalise, upstream, *operands):
    with tf.GradientTape() as tape:
        tape.watch(operands)
        results = normalise(*operands, EPSILON)
    return [*results, *tape.gradient(results[0], operands, upstream)]


def test_one_graph_matches_the_float64_formula_at_every_shape():
    random = np.random.default_rng(0)
    ours = tf.function(
        lambda *tensors: results_and_gradients(cpu_batch_norm, *tensors),
        input_signature=[tf.TensorSpec([None, None, None, 20])] * 2 + [tf.TensorSpec([20])] * 2,
    )
    for shape in [(1, 1, 1, 20), (3, 1, 1, 20), (2, 5, 7, 20), (16, 8, 8, 20)]:
        spreads, centres = random.uniform(0.05, 3, 20), random.normal(0, 3, 20)
        draws = [random.normal(size=shape), random.normal(centres, spreads, shape), *random.normal(size=(2, 20))]
        tensors = [tf.constant(it, tf.float32) for it in draws]
        expected = results_and_gradients(textbook, *(tf.cast(it, tf.float64) for it in tensors))
        for own, exact in zip(ours(*tensors), expected, strict=True):
            np.testing.assert_allclose(own, exact, atol=1e-4 * max(np.abs(exact).max(), 1))


def train(table, data):
    """The losses of three steps, the state after them, and whether the stock kernel took part."""
    engine = engine_for(table, data)
    losses = run_steps(engine, range(3))
    (step,) = engine.step.graphs.values()
    kernels = {operation.type for operation in step.graph.get_operations()}
    return losses, engine.state.copy_to_host(), "FusedBatchNormV3" in kernels


def test_a_wide_model_trains_as_with_the_stock_kernel(tiny_data, monkeypatch):
    table = small_table(model="tests.user_models:small", model_options={"width": MIN_CHANNELS}, ranks=1)
    losses, state, used_stock = train(table, tiny_data)
    assert not used_stock

    monkeypatch.setattr("hvdtrain.training.kernels.MIN_CHANNELS", MIN_CHANNELS + 1)
    stock_losses, stock_state, used_stock = train(table, tiny_data)
    assert used_stock
    np.testing.assert_allclose(losses, stock_losses, atol=1e-4)
    for name, tensor in state.items():
        np.testing.assert_allclose(tensor, stock_state[name], atol=1e-4, err_msg=name)
