"""A model of your own. From this folder: hvdtrain --strategy demo --model my_model:convnet --data_dir D --log_dir L"""

import keras
from keras import layers


def convnet(classes: int, width: int = 32) -> keras.Model:
    x = images = keras.Input((None, None, 3))  # any size, so that the table may resize progressively
    for stage in range(3):
        x = layers.Conv2D(width << stage, 3, strides=2 if stage else 1, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(classes)(x))
