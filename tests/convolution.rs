//! Convolutions at ordinary sizes, whose blocks of Winograd tiles end on an image's last line.

use crate::harness::assert_prints;

#[test]
fn a_convnet_trains_on_images_of_180_pixels() {
    let setup = r#"
            let model = Sequential([Input([180, 180, 3]), Conv2D(32, 3, #{ activation: "relu" }),
            MaxPooling2D(2),
            Conv2D(64, 3, #{ activation: "relu" }), GlobalAveragePooling2D(), Dense(1, "sigmoid")]);
        model.compile("rmsprop", "binary_crossentropy");
        let history = model.fit(ones([32, 180, 180, 3]), ones([32]), #{ epochs: 2, verbose: 0 });"#;
    assert_prints(setup, &[("history.loss[1] < history.loss[0]", "true")]);
}

#[test]
fn a_transposed_convolution_counts_the_taps_that_reach_each_pixel() {
    let setup = r#"
        let y = Conv2DTranspose(64, 3, #{
            kernel_initializer: "ones"
        }).apply(ones([33, 19, 15, 70]));
        let taps = (y / 70).round();"#;
    assert_prints(
        setup,
        &[
            ("y.shape", "[33, 21, 17, 64]"),
            ("(y / 70 - taps).abs().max().item() < 1e-4", "true"),
            (
                "[taps[32][0][0][0].item(), taps[32][20][8][63].item(), \
                 taps[32][10][8][63].item()]",
                "[1.0, 3.0, 9.0]",
            ),
            (
                r#"taps.astype("int32").sum().item() == 33 * 19 * 15 * 9 * 64"#,
                "true",
            ),
        ],
    );
}
