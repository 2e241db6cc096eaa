//! Budgets, on the CPU.

use std::path::Path;

use super::{json, number, smolder};

#[test]
fn each_task_keeps_each_budget_on_the_cpu_and_gives_the_same_bits() {
    let folder = Path::new(".");
    for model in [
        "resnet18 --image-size 64 --classes 4",
        "unet2d --patch-size 24",
        // Its batch is a good part of the peak.
        "unet2d --patch-size 48 --channels 64",
        "gpt_nano --context 48",
    ] {
        let flags = |batch| format!("--device cpu --model {model} --batch-size {batch}");
        for batch in [3, 8] {
            let ample = json(folder, &format!("plan {}", flags(batch)));
            assert_eq!(ample["recompute"], "none");
            let (least, most) = (number(&ample["min_mib"]), number(&ample["peak_mib"]) + 0.1);
            let losses = [most, least.midpoint(most), least].map(|budget| {
                let flags = format!("{} --memory {budget}MiB", flags(batch));
                let (plan, run) = (
                    json(folder, &format!("plan {flags}")),
                    json(folder, &format!("bench {flags} --rounds 1")),
                );
                let (planned, peak) = (number(&plan["peak_mib"]), number(&run["peak_mib"]));
                assert!(
                    peak <= budget + 0.05 && (planned / peak - 1.0).abs() < 0.05,
                    "{plan} {run}"
                );
                let predicts = run["predict_ms"].as_f64().is_some_and(|ms| ms > 0.0);
                assert_eq!(predicts, model.starts_with("unet"), "{run}");
                let parts: f64 = plan["breakdown"]
                    .as_object()
                    .unwrap()
                    .values()
                    .map(number)
                    .sum();
                assert!(
                    (parts - planned).abs() < 0.4
                        && number(&plan["max_batch_size"]) >= f64::from(batch),
                    "{plan}"
                );
                run["last_loss"].clone()
            });
            assert!(
                losses.iter().all(|loss| *loss == losses[0]),
                "{model}: {losses:?}"
            );
        }
    }
}

#[test]
fn a_run_that_does_not_fit_names_flags_that_do() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let train = "train --model trafficnet --device cpu --data builtin:shapes --steps 1";
    // The kernels' scratch memory depends on the machine.
    let plan = "plan --model trafficnet --device cpu --classes 4 --batch-size 48";
    let memory = format!(
        "--memory {}MiB",
        number(&json(folder, plan)["min_mib"]) - 2.0
    );
    let refusal = smolder(
        folder,
        &format!("{train} --out refused --batch-size 48 {memory}"),
    );
    assert!(!refusal.success && !folder.join("refused").exists());
    let remedies: Vec<_> = refusal
        .err
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .collect();
    assert_eq!(remedies.len(), 4, "{}", refusal.err);
    for (number, remedy) in remedies.into_iter().enumerate() {
        let kept = ["--batch-size 48", &memory]
            .into_iter()
            .filter(|flag| !remedy.contains(&flag[..8]));
        let flags: Vec<_> = kept.chain([remedy]).collect();
        json(
            folder,
            &format!("{train} --out {number} {}", flags.join(" ")),
        );
    }
    let auto = smolder(
        folder,
        &format!("{train} --out auto --batch-size auto {memory}"),
    );
    assert!(
        auto.success && auto.err.contains("batch size: 16"),
        "{}",
        auto.err
    );
}

#[test]
fn remedies_are_combined_where_none_is_enough_alone() {
    let folder = tempfile::tempdir().unwrap();
    // The weights and moments alone take 134 MiB.
    let plan = "plan --model resnet18 --device cpu --image-size 96 --memory 110MiB";
    let refused = json(folder.path(), &format!("{plan} --batch-size 128"));
    let both = refused["would_fit"][1].as_str().unwrap();
    assert!(
        both.starts_with("--batch-size") && both.ends_with("--compact-state"),
        "{refused}"
    );
    assert_eq!(json(folder.path(), &format!("{plan} {both}"))["fits"], true);
}

#[test]
fn every_task_and_command_names_remedies_that_it_accepts() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    super::photos(folder);
    super::tasks::squares(&folder.join("masks"));
    std::fs::write(folder.join("text.txt"), include_str!("budget.rs")).unwrap();
    for (run, model) in [
        ("a", "trafficnet --data photos --image-size 96"),
        ("b", "unet2d --data masks --patch-size 32"),
        ("c", "gpt_nano --data text.txt"),
    ] {
        let train = format!("train --device cpu --steps 1 --model {model} --out");
        let needs = |line: &str| {
            let refusal = smolder(folder, &format!("{line} --memory 1MiB")).err;
            let least = refusal
                .split("--memory ")
                .nth(1)
                .and_then(|rest| rest.split("MiB").next()?.parse::<u32>().ok());
            least.unwrap_or_else(|| panic!("{refusal}"))
        };
        json(folder, &format!("{train} {run} --batch-size 8"));
        let data = model.split(' ').nth(2).unwrap();
        for command in [
            format!("{train} {run}2"),
            format!("eval {run} --device cpu --data {data}"),
        ] {
            let budget = needs(&format!("{command} --batch-size 8")) - 1;
            let refusal = smolder(
                folder,
                &format!("{command} --batch-size 8 --memory {budget}MiB"),
            )
            .err;
            let smaller = refusal
                .lines()
                .find(|line| line.starts_with("  --batch-size"));
            let smaller = smaller
                .unwrap_or_else(|| panic!("{command}: {refusal}"))
                .trim();
            json(folder, &format!("{command} {smaller} --memory {budget}MiB"));
        }
    }
}

#[test]
fn a_profile_names_each_kind_of_kernel_and_changes_no_loss() {
    let folder = tempfile::tempdir().unwrap();
    let bench = "bench --model gpt_nano --device cpu --batch-size 2 --context 16 --rounds 1";
    let [plain, profiled] =
        ["", " --profile"].map(|flag| json(folder.path(), &(bench.to_owned() + flag)));
    assert!(plain["profile"].is_null() && plain["last_loss"] == profiled["last_loss"]);
    let kinds = profiled["profile"].as_array().unwrap();
    assert!(kinds.is_sorted_by(|longer, shorter| number(&longer["ms"]) >= number(&shorter["ms"])));
    // The model has four blocks.
    for name in ["attention::forward", "attention::backward"] {
        let kind = kinds.iter().find(|kind| kind["kernel"] == name);
        assert_eq!(
            kind.map(|kind| number(&kind["launches"])),
            Some(4.0),
            "{profiled}"
        );
    }
}

#[test]
fn train_fits_the_least_budget_that_plan_gives_whatever_the_last_batch() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    super::tasks::squares(&directory.join("cases"));
    // That leaves seven training cases, of one patch each.
    for part in ["images", "masks"] {
        std::fs::remove_file(directory.join(format!("cases/{part}/9.pgm"))).unwrap();
    }
    std::fs::write(directory.join("text.txt"), "abcd\n".repeat(90)).unwrap();
    for (index, (step, sizes, data)) in [
        (
            "unet2d --patch-size 48 --batch-size 2",
            " --classes 3 --channels 3",
            "cases",
        ),
        (
            "trafficnet --image-size 32 --batch-size 7 --augment strong",
            " --classes 4",
            "builtin:shapes",
        ),
        (
            "gpt_nano --context 32 --batch-size 4 --accumulate 2",
            " --classes 5",
            "text.txt",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let step = format!("--device cpu --model {step}");
        let least = number(&json(directory, &format!("plan {step}{sizes}"))["min_mib"]);
        let train = format!("train {step} --data {data} --steps 1 --out run{index} --memory");
        let refusal = smolder(directory, &format!("{train} {}MiB", least - 1.0));
        assert!(
            refusal.err.contains(&format!("--memory {least}MiB")),
            "{step}: {}",
            refusal.err
        );
        let run = json(directory, &format!("{train} {least}MiB"));
        assert!(number(&run["peak_mib"]) <= least, "{step}: {run}");
    }
}

#[test]
fn a_refusal_under_strong_augmentation_names_a_batch_size_that_fits() {
    let directory = tempfile::tempdir().unwrap();
    let train = "train --model trafficnet --device cpu --data builtin:shapes --augment strong \
        --steps 1 --out run --memory 16MiB";
    let refusal = smolder(directory.path(), train).err;
    let remedy = refusal
        .lines()
        .find(|line| line.starts_with("  --batch-size"));
    let remedy = remedy.unwrap_or_else(|| panic!("{refusal}")).trim();
    let run = json(directory.path(), &format!("{train} {remedy}"));
    assert!(number(&run["peak_mib"]) <= 16.0, "{run}");
}

#[test]
fn plan_names_the_host_budget_where_that_is_too_low() {
    let plan = "plan --model trafficnet --device cpu --batch-size 4";
    let refused = json(Path::new("."), &format!("{plan} --host-memory 1MiB"));
    let remedy = refused["would_fit"][0].as_str().unwrap();
    assert!(
        remedy.ends_with(&format!("--host-memory {}MiB", refused["min_mib"])),
        "{refused}"
    );
    assert_eq!(
        json(Path::new("."), &format!("{plan} {remedy}"))["fits"],
        true
    );
}
