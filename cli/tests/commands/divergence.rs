//! Runs whose learning rate makes the weights explode.

use std::fs;

use super::paths::create_tasks;
use super::{assert_refused, json};

#[test]
fn diverged_weights_leave_the_last_usable_checkpoint_in_every_task() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    for (index, (model, data)) in create_tasks(root).into_iter().enumerate() {
        let train = format!("train --model {model} --data {data} --device cpu --schedule constant");
        let expected = json(root, &format!("{train} --steps 1 --out {index}"));
        let read_checkpoint = || {
            let names = ["state", "model", "best"];
            names.map(|name| fs::read(root.join(format!("{index}/{name}.safetensors"))).unwrap())
        };
        let (usable, resume) = (
            read_checkpoint(),
            format!("train --resume {index} --device cpu"),
        );
        // After a periodic save, and at the last step.
        for flags in ["--steps 9 --save-every 1", "--steps 2"] {
            let line = format!("{resume} --lr 1e20 {flags}");
            assert_refused(root, &line, "try a lower learning rate");
            assert!(read_checkpoint() == usable, "{model}: {flags}");
        }
        let scored = json(root, &format!("eval {index} --device cpu --data {data}"));
        assert_eq!(scored["loss"], expected["val_loss"], "{model}");
        assert_eq!(json(root, &format!("{resume} --lr 1e-3"))["steps"], 2);
    }
}
