use burn::nn::{LinearConfig, LinearLayout};
use burn::tensor::{Device, TensorData};
use smolder_layers::keys::{self, ShapeMismatch};

use crate::support::formula::noise;
use crate::support::{alone, values};

fn select_weight(shape: &[usize]) -> impl FnMut(&str) -> Option<TensorData> {
    move |key| (key == "weight").then(|| noise(key, shape))
}

#[test]
fn try_load_accepts_only_the_stored_shape_of_a_parameter() {
    alone(|| {
        // A column-major layer stores its weight transposed.
        for (layout, expected) in [(LinearLayout::Row, [3, 4]), (LinearLayout::Col, [4, 3])] {
            let config = LinearConfig::new(3, 4).with_layout(layout);
            let load = |shape: &[usize]| {
                keys::try_load(config.init(&Device::flex()), select_weight(shape))
            };
            let transposed = [expected[1], expected[0]];
            for actual in [&transposed[..], &[12], &[expected[0], 5]] {
                let mismatch = ShapeMismatch {
                    key: "weight".into(),
                    expected: expected.into(),
                    actual: actual.into(),
                };
                assert_eq!(load(actual).unwrap_err(), mismatch);
            }
            let weight = load(&expected).unwrap().weight;
            assert_eq!(weight.dims(), [3, 4]);
            assert_eq!(
                values(weight.transform_for_save().val()),
                noise("weight", &expected).iter().collect::<Vec<f32>>()
            );
        }
    });
}

#[test]
#[should_panic = "`weight` has shape [4, 3], but the module expects [3, 4]"]
fn load_panics_at_once_on_a_misshapen_tensor() {
    alone(|| {
        let layer = LinearConfig::new(3, 4).init(&Device::flex());
        keys::load(layer, select_weight(&[4, 3]));
    });
}
