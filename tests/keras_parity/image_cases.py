"""Volumes, and the layers that crop and augment images."""

from layer_cases import FILL_MODES, IMAGE, SMALL_IMAGE, between, moved

from recorder import Case, K

VOLUME = (5, 6, 4, 2)

VOLUMES = [
    between("conv3d_valid", VOLUME, K.Conv3D(3, (2, 3, 2), activation="tanh")),
    between("conv3d_same_strided", VOLUME, K.Conv3D(3, 3, strides=(2, 1, 3), padding="same")),
    between("conv3d_dilated_grouped", VOLUME, K.Conv3D(6, 2, dilation_rate=(3, 2, 1), groups=2, padding="same")),
    between("conv3d_transpose_same", VOLUME, K.Conv3DTranspose(3, (4, 3, 2), strides=2, padding="same")),
    between("conv3d_transpose_valid", VOLUME, K.Conv3DTranspose(2, 3, strides=(2, 1, 2))),
    between("conv3d_transpose_wide_strides", VOLUME, K.Conv3DTranspose(2, 2, strides=(3, 1, 1))),
    between("conv3d_transpose_dilated", VOLUME, K.Conv3DTranspose(2, 2, dilation_rate=2, padding="same")),
    between("max_pooling3d", VOLUME, K.MaxPooling3D()),
    between("max_pooling3d_same", VOLUME, K.MaxPooling3D((3, 2, 3), strides=2, padding="same")),
    between("average_pooling3d_same", VOLUME, K.AveragePooling3D(3, strides=(2, 2, 1), padding="same")),
    between("global_average_pooling3d", VOLUME, K.GlobalAveragePooling3D()),
    between("global_max_pooling3d", VOLUME, K.GlobalMaxPooling3D(keepdims=True)),
    between(
        "reshaping3d",
        VOLUME,
        K.ZeroPadding3D(((1, 0), (0, 2), (1, 1))),
        K.UpSampling3D((2, 1, 2)),
        K.Cropping3D(((2, 3), (1, 0), (0, 5))),
    ),
]

AUGMENTATIONS = [
    *(moved(f"random_zoom_{mode}", K.RandomZoom((0.45, 0.45), fill_mode=mode)) for mode in FILL_MODES),
    moved("random_zoom_in", K.RandomZoom((-0.3, -0.3), (0.15, 0.15))),
    moved("random_contrast", K.RandomContrast((-0.4, 0.4), value_range=(-1, 1))),
    moved("random_brightness", K.RandomBrightness((0.2, 0.2), value_range=(-1, 1))),
    between("center_crop", IMAGE, K.CenterCrop(4, 3)),
    between("center_crop_enlarged", SMALL_IMAGE, K.CenterCrop(6, 9)),
    # The same size as the image is the one crop that leaves nothing to chance.
    Case("random_crop_whole", SMALL_IMAGE, [K.Dense(2), K.RandomCrop(5, 4)], augments=True, samples=5),
]

CASES = VOLUMES + AUGMENTATIONS
