"""Stock tf.data and Keras, written as their guides suggest: with_tensorflow.py input|train FOLDER SIZE BATCH."""

import os
import sys
from functools import partial

import keras
import tensorflow as tf
from tensorflow.python.eager import context

part = sys.argv[1]
folder = sys.argv[2]
size = int(sys.argv[3])
batch_size = int(sys.argv[4])
is_distributed = "TF_CONFIG" in os.environ
if is_distributed:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    # Or the workers would take each other for dead, after being suspended for the other contestants' turns.
    runtime = context.context()
    runtime.configure_coordination_service = partial(
        runtime.configure_coordination_service, heartbeat_timeout_in_ms=10**7
    )
strategy = tf.distribute.MultiWorkerMirroredStrategy() if is_distributed else tf.distribute.get_strategy()
FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
}


def parse(record):
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.io.decode_jpeg(example["image/encoded"], channels=3)
    begin, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros([1, 0, 4]),
        min_object_covered=0.0,
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.image.resize(tf.ensure_shape(tf.slice(image, begin, extent), [None, None, 3]), [size, size])
    return tf.image.random_flip_left_right(image), example["image/class/label"] - 1


def dataset(_=None):
    records = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{folder}/train-*")).shuffle(1000).repeat()
    return records.map(parse, tf.data.AUTOTUNE, deterministic=False).batch(batch_size, drop_remainder=True).prefetch(2)


def report(step, logs=None):
    print(f"steps@{step}")


if part == "input":
    for step, _ in enumerate(dataset()):
        report(step)

with strategy.scope():
    model = keras.Sequential(
        [
            keras.layers.Rescaling(1 / 127.5, -1),
            keras.applications.ResNet50(
                weights=None, input_shape=(size, size, 3), classes=250, classifier_activation=None
            ),
        ]
    )
    model.build((None, size, size, 3))
    optimizer = keras.optimizers.SGD(0.001, momentum=0.9, nesterov=True, weight_decay=2e-4)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
if not is_distributed:
    reporting = keras.callbacks.LambdaCallback(on_train_batch_end=report)
    model.fit(dataset(), steps_per_epoch=10**6, verbose=0, callbacks=[reporting])


# Keras 3's `fit` raises on this strategy's PerReplica batches, so this is the loop from TensorFlow's guide.
def replica_step(images, labels):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(labels, model(images, training=True), from_logits=True)
        loss = tf.nn.compute_average_loss(losses)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))
    return loss


with strategy.scope():
    optimizer.build(model.trainable_weights)
train_step = tf.function(lambda batch: strategy.run(replica_step, batch))
for step, batch in enumerate(strategy.distribute_datasets_from_function(dataset)):
    train_step(batch)
    report(step)
