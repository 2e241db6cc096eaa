use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{Device, Int, Tensor, TensorData};
use smolder_layers::{cross_entropy, narrow};
use smolder_zoo::{GptCache, Model, UNetConfig};

use super::{create, parse, sample};
use crate::support::formula::{each_tensor, fill, integers, noise};
use crate::support::{Target, alone, assert_close, assert_within, floats, on_each_device, values};

const CLASSES: usize = 10;

fn classes<const D: usize>(name: &str, shape: &[usize], device: &Device) -> Tensor<D, Int> {
    let all = integers(name, CLASSES, shape.iter().product());
    let all: Vec<_> = all.into_iter().map(|class| class as i32).collect();
    Tensor::from_data(TensorData::new(all, shape.to_vec()), device)
}

fn input<const D: usize>(shape: &[usize], device: &Device) -> Tensor<D> {
    Tensor::from_data(noise("input", shape), device)
}

fn scored<const D: usize, const L: usize>(logits: Tensor<D>) -> (Vec<f32>, Tensor<1>) {
    let mut shape = logits.dims().to_vec();
    shape.remove(1);
    let labels = classes::<L>("labels", &shape, &logits.device());
    (sample(logits.clone()), cross_entropy(logits, labels, 0.0))
}

fn logits_and_loss(model: &Model, shape: &[usize], device: &Device) -> (Vec<f32>, Tensor<1>) {
    match model {
        Model::Classifier(model) => scored::<2, 1>(model.forward(input(shape, device))),
        Model::UNet2d(model) => scored::<4, 3>(model.forward(input(shape, device))),
        Model::UNet3d(model) => scored::<5, 4>(model.forward(input(shape, device))),
        Model::Gpt(model) => {
            let [tokens, next] = ["input", "labels"].map(|name| classes(name, shape, device));
            let logits = model.forward(tokens.clone()).swap_dims(1, 2);
            (sample(logits), model.loss(tokens, next))
        }
    }
}

/// The reference holds each gradient's projection on a direction made from its key.
fn assert_gradients(model: Model, loss: Tensor<1>, want: &[f32], what: &str) {
    let (gradients, mut found) = (loss.backward(), BTreeMap::new());
    each_tensor(model, |key, tensor| {
        let gradient = values(tensor.into_tensor::<1>().grad(&gradients)?);
        let direction = noise(&format!("{key} direction"), &[gradient.len()]);
        let (mut projection, mut square) = (0.0, 0.0);
        for (d, g) in direction.iter::<f32>().zip(gradient) {
            projection += f64::from(d * g);
            square += f64::from(g * g);
        }
        found.insert(key.to_owned(), (projection as f32, square.sqrt() as f32));
        None
    });
    let got: Vec<_> = found.values().map(|pair| pair.0).collect();
    let length = |all: &[f32]| all.iter().map(|v| v * v).sum::<f32>().sqrt();
    let errors: Vec<_> = got.iter().zip(want).map(|(got, want)| got - want).collect();
    println!(
        "gradients of {what}: off by {:.1e} of their norm",
        length(&errors) / length(want)
    );
    assert_close(&got, want, 1e-2, &format!("gradients of {what}"));
    // A small gradient could be quite wrong within the norm of all. Some are zero but for rounding.
    for ((key, (_, norm)), error) in found.iter().zip(errors) {
        let allowed = 0.1 * norm + 1e-5 * length(want);
        assert!(
            error.abs() <= allowed,
            "{key} of {what}: off by {error:.1e} in {norm:.1e}"
        );
    }
}

fn equals_pytorchs(name: &str, target: &Target) {
    let want = &parse(include_str!("../reference/families.json"))[name];
    let what = format!("{name} on {}", target.name);
    let shape: Vec<usize> = serde_json::from_value(want["input"].clone()).unwrap();
    let device = target.device.clone().autodiff();
    let model = fill(match name {
        "unet2d_instance" => {
            let config = UNetConfig::new(shape[1], CLASSES).with_instance_norm(true);
            Model::UNet2d(config.init(&device))
        }
        _ => create(name, &device, |sizes| {
            (sizes.classes, sizes.channels, sizes.size) =
                (CLASSES, shape[1], shape[shape.len() - 1]);
        }),
    });
    let compare = |got: &[f32], field: &str, share| {
        let (want, what) = (floats(&want[field]), format!("{field} of {what}"));
        assert_within(got, &want, 1e-3, &what);
        assert_close(got, &want, share, &what);
    };

    let valid = model.valid();
    compare(
        &logits_and_loss(&valid, &shape, &target.device).0,
        "logits",
        1e-4,
    );
    if let Model::Classifier(classifier) = valid {
        let features = classifier.features(input(&shape, &target.device));
        assert_eq!(want["map"], serde_json::json!(features.dims()), "{what}");
        compare(&sample(features), "features", 1e-4);
    }
    let (logits, loss) = logits_and_loss(&model, &shape, &device);
    compare(&logits, "training_logits", 1e-3);
    assert_gradients(model, loss, &floats(&want["gradients"]), &what);
}

macro_rules! members {
    ($($name:ident: $is_small:tt,)*) => {
        $(#[test]
        #[cfg_attr(not(any($is_small, test_cpu, test_cuda)), ignore = "too slow on a software GPU")]
        fn $name() {
            on_devices_where(
                |target| $is_small || target.is_hardware(),
                |target| super::equals_pytorchs(stringify!($name), target),
            );
        })*
    };
}

mod equals_pytorchs {
    use crate::support::on_devices_where;

    members! {
        resnet18: true,
        resnet50: false,
        resnext50_32x4d: false,
        wide_resnet50_2: false,
        seresnet50: false,
        convnext_tiny: false,
        mobilenetv2_100: false,
        mobilenetv3_small_100: true,
        mobilenetv3_large_100: false,
        efficientnet_b0: false,
        vit_tiny_patch16_224: true,
        vgg11: false,
        vgg11_bn: false,
        densenet121: false,
        trafficnet: true,
        unet2d: true,
        unet2d_instance: false,
        unet3d: false,
        gpt_nano: true,
    }
}

#[test]
fn dropout_changes_training_and_not_evaluation() {
    alone(|| {
        let (cpu, device) = (Device::flex(), Device::flex().autodiff());
        for (name, shape) in [
            ("convnext_tiny", &[16, 3, 32, 32][..]),
            ("mobilenetv3_small_100", &[4, 3, 32, 32]),
            ("efficientnet_b0", &[4, 3, 32, 32]),
            ("vit_tiny_patch16_224", &[2, 3, 32, 32]),
            ("gpt_nano", &[2, 32]),
        ] {
            let [with, without] = [true, false].map(|dropout| {
                let model = fill(create(name, &device, |sizes| {
                    (sizes.classes, sizes.size, sizes.dropout) = (CLASSES, 32, dropout);
                }));
                let evaluated = logits_and_loss(&model.valid(), shape, &cpu).0;
                (evaluated, logits_and_loss(&model, shape, &device).0)
            });
            assert_close(&with.0, &without.0, 1e-6, name);
            let moved = with
                .1
                .iter()
                .zip(without.1)
                .any(|(a, b)| (a - b).abs() > 1e-3);
            assert!(moved, "{name}");
        }
    });
}

#[test]
fn a_gpts_cache_gives_the_logits_of_the_whole_sequence() {
    on_each_device(|target| {
        let Model::Gpt(model) = fill(create("gpt_nano", &target.device, |_| ())) else {
            panic!("gpt_nano is a GPT");
        };
        let tokens = classes::<2>("input", &[2, 12], &target.device);
        let (whole, mut cache) = (model.forward(tokens.clone()), GptCache::default());
        for part in [0..5, 5..6, 6..7, 7..12] {
            let want = values(narrow(whole.clone(), 1, part.end - 1..part.end));
            let part = tokens.clone().narrow(1, part.start, part.len());
            let got = values(model.next_logits(part, &mut cache));
            assert_close(&got, &want, 1e-4, &target.name);
        }
    });
}
