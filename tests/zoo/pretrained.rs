use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use serde_json::Value;
use smolder_training::{Batch, ImageClassification, Step, StepConfig};
use smolder_zoo::{Classifier, GptCache, Head, Model, find, hub};

use super::{create, parse, sample, sample_of};
use crate::support::formula::{integers, noise};
use crate::support::{Target, assert_within, floats, on_devices_where, values};

/// Runs `test` with the weights of the entry's repository, or of another, and their reference.
fn with_pretrained(name: &str, other: Option<&str>, test: impl Fn(Model, &Value, &Target)) {
    let references = parse(include_str!("../reference/pretrained.json"));
    on_devices_where(Target::is_hardware, |target| {
        let entry = find(name).unwrap();
        let file = other.map_or_else(|| entry.pretrained(false), |it| hub::weights(it, false));
        let model = create(name, &target.device, |_| ());
        let (model, head) = entry.load(model, &file.unwrap()).unwrap();
        assert_eq!(head, Head::Loaded);
        test(model, &references[other.unwrap_or(name)], target);
    });
}

fn batch(name: &str, samples: usize, size: usize, classes: usize) -> Batch {
    let side = size / 32;
    let squares = integers(&format!("{name} squares"), 224, samples * side * side * 3);
    let mut pixels = integers(&format!("{name} grain"), 32, samples * size * size * 3);
    for (index, pixel) in pixels.iter_mut().enumerate() {
        let (row, column) = (index / 3 / size / 32, index / 3 % size / 32);
        *pixel += squares[(row * side + column) * 3 + index % 3];
    }
    let labels = integers(&format!("{name} labels"), classes, samples);
    ImageClassification::<Classifier>::batch(
        pixels.iter().map(|&byte| byte as u8).collect(),
        &labels,
    )
}

#[test]
#[ignore = "downloads 150 MB of weights"]
fn resnets_give_timms_logits_and_pytorchs_losses() {
    for name in ["resnet18", "resnet50"] {
        with_pretrained(name, None, |model, want, target| {
            let Model::Classifier(model) = model else {
                panic!("{name} is a classifier");
            };
            let (entry, what) = (find(name).unwrap(), format!("{name} on {}", target.name));
            let normalization = entry.preprocessing(entry.sizes).normalization;
            let pixels = Tensor::from_data(batch("test", 1, 224, 2).remove(0), &target.device);
            let got = values(model.forward(normalization.apply(pixels, [1, 224, 224], DType::F32)));
            assert_within(
                &got,
                &floats(&want["logits"]),
                1e-3,
                &format!("logits of {what}"),
            );

            let task = ImageClassification::new(Classifier::forward, 96, normalization);
            let mut step = Step::new(model, task, StepConfig::default(), &target.device).unwrap();
            let losses = (0..10).map(|number| {
                let batch = batch(&format!("step {}", number % 2), 8, 96, 1000);
                step.train(batch, 1e-6).unwrap().wait().unwrap()
            });
            assert_within(
                &losses.collect::<Vec<_>>(),
                &floats(&want["losses"]),
                1e-3,
                &format!("losses of {what}"),
            );
        });
    }
}

#[test]
#[ignore = "downloads 350 MB of weights"]
fn googles_vit_gives_transformers_logits() {
    let repository = Some("google/vit-base-patch16-224");
    with_pretrained("vit_base_patch16_224", repository, |model, want, target| {
        let Model::Classifier(model) = model else {
            panic!("a ViT is a classifier");
        };
        let images = Tensor::from_data(noise("input", &[1, 3, 224, 224]), &target.device);
        let what = format!("logits of Google's ViT on {}", target.name);
        assert_within(
            &sample(model.forward(images)),
            &floats(&want["logits"]),
            1e-3,
            &what,
        );
    });
}

fn row(tokens: &[i32], device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(TensorData::new(tokens.to_vec(), [1, tokens.len()]), device)
}

#[test]
#[ignore = "downloads 900 MB of weights"]
fn gpt2_continues_a_prompt_as_transformers_does() {
    for name in ["gpt2", "distilgpt2"] {
        with_pretrained(name, None, |model, want, target| {
            let Model::Gpt(model) = model else {
                panic!("{name} is a GPT");
            };
            let mut unread: Vec<i32> = serde_json::from_value(want["prompt"].clone()).unwrap();
            let (mut cache, mut tokens, mut logits) = (GptCache::default(), Vec::new(), Vec::new());
            for _ in 0..50 {
                logits = values(model.next_logits(row(&unread, &target.device), &mut cache));
                let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
                unread = vec![best.unwrap() as i32];
                tokens.extend_from_slice(&unread);
            }
            let what = format!("{name} on {}", target.name);
            assert_eq!(want["continuation"], serde_json::json!(tokens), "{what}");
            assert_within(
                &sample_of(logits),
                &floats(&want["last_logits"]),
                1e-3,
                &format!("last logits of {what}"),
            );
        });
    }
}
