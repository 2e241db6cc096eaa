//! Several ranks under Open MPI's `mpirun`, beside one process.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use safetensors::SafeTensors;
use serde_json::Value;

use super::resume::{remains, wait_for_lines, with_text};
use super::{Outcome, assert_refused, json, metrics, number, photos, tasks::squares};

/// Open MPI's settings for talking over this machine's loopback alone.
pub const LOOPBACK: [(&str, &str); 6] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,tcp"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_plm", "isolated"),
    ("OMPI_MCA_ess_singleton_isolated", "1"),
];

/// The text has 44 windows, so at 6 for a step the last has 2: too few for three ranks. SGD, since
/// the adaptive optimisers make a full step of the rounding in a gradient that should be zero.
const TEXT: &str = "train --model gpt_nano --device cpu --data text.txt --context 8 --no-dropout --optimizer nesterov --schedule constant";

/// Each of `groups` is a number of ranks, and their command.
fn mpirun(folder: &Path, groups: &[(usize, &str)]) -> Command {
    let mut command = Command::new("mpirun");
    command.args("--allow-run-as-root --oversubscribe --bind-to none --timeout 200".split(' '));
    for (number, (ranks, line)) in groups.iter().enumerate() {
        command.args((number > 0).then_some(":"));
        command.args(["-n", &ranks.to_string(), env!("CARGO_BIN_EXE_smolder")]);
        command.args(line.split(' '));
    }
    command.current_dir(folder).stdin(Stdio::null());
    command.envs(LOOPBACK).envs([
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
        ("CUDA_VISIBLE_DEVICES", ""),
        ("RAYON_NUM_THREADS", "1"),
    ]);
    command
}

/// The one result that the job prints.
#[track_caller]
fn together(folder: &Path, groups: &[(usize, &str)]) -> Value {
    let Outcome { success, out, err } = Outcome::of(mpirun(folder, groups));
    assert!(success, "{err}");
    assert_eq!(err.matches("device: ").count(), 1, "{err}");
    serde_json::from_str(&out).unwrap()
}

#[track_caller]
fn on(ranks: usize, folder: &Path, line: &str) -> Value {
    together(folder, &[(ranks, &format!("{line} --json"))])
}

/// The job fails, and says why once.
#[track_caller]
fn assert_ends(folder: &Path, groups: &[(usize, &str)], named: &str) -> String {
    let Outcome { success, err, .. } = Outcome::of(mpirun(folder, groups));
    let errors = err.lines().filter(|line| line.contains("error: "));
    let is_told_once = errors.count() == 1 && err.contains(named);
    assert!(
        !success && is_told_once && !err.contains("panicked"),
        "{err}"
    );
    err
}

fn weights(run: &Path) -> Vec<f32> {
    let bytes = fs::read(run.join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|first, second| first.0.cmp(&second.0));
    let words = tensors
        .iter()
        .flat_map(|(_, view)| view.data().as_chunks().0);
    words.map(|&word| f32::from_le_bytes(word)).collect()
}

/// The runs have the same steps and evaluations, and their figures and weights are within 1e-5.
#[track_caller]
fn assert_alike(folder: &Path, runs: [&str; 2]) {
    let [first, second] = runs.map(|run| metrics(&folder.join(run)));
    assert_eq!(first.len(), second.len());
    for (first, second) in first.iter().zip(&second) {
        for (key, value) in first.as_object().unwrap() {
            let is_near = (number(value) - number(&second[key])).abs() < 1e-5;
            assert!(is_near || key == "peak_mib", "{runs:?}: {first} {second}");
        }
    }
    let [first, second] = runs.map(|run| weights(&folder.join(run)));
    let gaps = first.iter().zip(&second).map(|(a, b)| (a - b).abs());
    let widest = gaps.max_by(f32::total_cmp).unwrap();
    println!("{runs:?}: the weights differ by up to {widest:e}");
    assert!(
        first.len() == second.len() && widest < 1e-5,
        "{runs:?}: {widest}"
    );
}

#[test]
fn two_and_three_ranks_give_the_weights_of_one_process_sharded_or_not() {
    let folder = with_text();
    let (folder, train) = (folder.path(), format!("{TEXT} --epochs 2"));
    json(folder, &format!("{train} --batch-size 6 --out one"));
    for (ranks, size) in [(2, 3), (3, 2)] {
        let peaks = [("whole", ""), ("sharded", " --shard-optimizer")].map(|(name, flag)| {
            let run = format!("{name}{ranks}");
            let line = format!("{train} --batch-size {size} --out {run}{flag}");
            let result = on(ranks, folder, &line);
            assert_eq!(result["ranks"], ranks);
            assert_alike(folder, ["one", &run]);
            number(&result["peak_mib"])
        });
        let moments = 4.0 * weights(&folder.join("one")).len() as f64 / f64::from(1 << 20);
        let saving = moments * (1.0 - 1.0 / ranks as f64);
        assert!(peaks[0] - peaks[1] > 0.9 * saving, "{peaks:?} {saving}");
    }
}

fn assert_ranks_clip_accumulate_and_average(device: &str) {
    let directory = with_text();
    let directory = directory.path();
    let train = format!("{TEXT} --steps 5 --accumulate 2 --clip-norm 0.5 --ema 0.9");
    json(directory, &format!("{train} --batch-size 6 --out one"));
    let train = train.replace("cpu", device);
    let line = format!("{train} --batch-size 2 --shard-optimizer --out three");
    on(3, directory, &line);
    assert_alike(directory, ["one", "three"]);
}

#[test]
fn ranks_clip_accumulate_and_average_as_one_process_does() {
    assert_ranks_clip_accumulate_and_average("cpu");
}

#[test]
#[ignore = "requires a wgpu adapter"]
fn ranks_clip_accumulate_and_average_on_wgpu() {
    assert_ranks_clip_accumulate_and_average("wgpu");
}

/// With dropout and compact state, both of which draw at random.
#[test]
fn sharding_and_resuming_change_no_bit() {
    let folder = with_text();
    let folder = folder.path();
    let train = "train --model gpt_nano --device cpu --data text.txt --context 8 --batch-size 8 --compact-state --schedule constant";
    on(2, folder, &format!("{train} --epochs 2 --out whole"));
    let line = format!("{train} --epochs 1 --shard-optimizer --out sharded");
    on(2, folder, &line);
    on(2, folder, "train --resume sharded --device cpu --epochs 2");
    assert!(remains(&folder.join("whole")) == remains(&folder.join("sharded")));
}

/// With BatchNorm the weights are not those of one process, but `eval` must find the run's scores.
#[test]
fn each_picture_and_case_is_evaluated_once_with_the_weights_that_are_saved() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    squares(&folder.join("squares"));
    for (model, data, score) in [
        ("trafficnet --ema 0.5", "photos", "accuracy"),
        ("unet2d --patch-size 16", "squares", "dice"),
    ] {
        let train = format!("train --model {model} --device cpu --data {data}");
        let line = format!("{train} --batch-size 2 --steps 3 --out {score}");
        let run = on(3, folder, &line);
        let alone = json(folder, &format!("eval {score} --device cpu --data {data}"));
        for key in ["loss", score] {
            let gap = number(&run[format!("val_{key}")]) - number(&alone[key]);
            assert!(gap.abs() < 1e-5, "{run} {alone}");
        }
    }
}

fn start(folder: &Path, ranks: usize, line: &str) -> Child {
    let mut command = mpirun(folder, &[(ranks, line)]);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// Sends `signal` to the job's last rank, and returns the job's exit status and notes.
fn signal_a_rank(job: Child, signal: &str) -> (Option<i32>, String) {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id())).unwrap();
    let rank = children.split_whitespace().last().unwrap();
    let kill = format!("kill {signal} {rank}");
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
    let output = job.wait_with_output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_killed_rank_ends_the_job_which_resumes_on_any_number_of_ranks() {
    let folder = with_text();
    let (folder, resume) = (folder.path(), "train --resume run --device cpu");
    let run = folder.join("run");
    let last_step = || number(&metrics(&run).last().unwrap()["step"]) as usize;
    let line = format!("{TEXT} --lr 0.002 --batch-size 2 --shard-optimizer --save-every 2");
    let job = start(folder, 3, &format!("{line} --steps 100000 --out run"));
    wait_for_lines(&run, 5);
    let (status, err) = signal_a_rank(job, "-KILL");
    assert!(status == Some(137) && err.contains("signal 9"), "{err}");

    // One rank's signal stops all, with a save.
    let lines = metrics(&run).len();
    let job = start(folder, 2, resume);
    wait_for_lines(&run, lines + 3);
    let (status, err) = signal_a_rank(job, "-USR1");
    let stopped = format!("stopped and saved after step {}:", last_step());
    assert!(
        status == Some(130) && err.matches(&stopped).count() == 1,
        "{err}"
    );
    assert!(!err.contains("resuming after step 0"), "{err}");

    let epochs = last_step() / 8 + 1;
    on(4, folder, &format!("{resume} --epochs {epochs}"));
    let resume = format!("{resume} --epochs {}", epochs + 1);
    let line = format!("{resume} --batch-size 2");
    assert_refused(folder, &line, "keeps its 6 samples for each step");
    json(folder, &format!("{line} --accumulate 3"));
    let line = format!("{TEXT} --lr 0.002 --batch-size 6 --epochs {}", epochs + 1);
    json(folder, &format!("{line} --out one"));
    assert_alike(folder, ["one", "run"]);
}

#[test]
fn a_bad_file_on_one_rank_ends_the_job_with_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    // Damage in the middle is found only by the rank that decodes it. The last is evaluated by rank 1.
    let names = ["train/dark/bad.png", "val/light/bad.png"];
    let data = folder.join("data");
    fs::create_dir(&data).unwrap();
    fs::rename(folder.join("photos"), data.join("train")).unwrap();
    fs::create_dir_all(data.join("val/light")).unwrap();
    // The images differ, since a copy of a training image does not count in validation.
    let write_image = |name: &str| {
        let offset = name.bytes().map(u32::from).sum::<u32>();
        let noise = |x: u32, y: u32| [((x * x * y + offset) % 251) as u8; 3].into();
        image::RgbImage::from_fn(64, 64, noise)
            .save(data.join(name))
            .unwrap();
    };
    let damage_image = |name: &str| {
        let mut bytes = fs::read(data.join(name)).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle..][..32].fill(0);
        fs::write(data.join(name), bytes).unwrap();
    };
    (1..=3).for_each(|index| write_image(&format!("val/light/{index}.png")));
    names.into_iter().for_each(write_image);

    let train = "train --model trafficnet --device cpu --data data --batch-size 2";
    for (run, name) in names.into_iter().enumerate() {
        damage_image(name);
        let err = assert_ends(
            folder,
            &[(2, &format!("{train} --epochs 1 --out {run}"))],
            name,
        );
        assert!(err.contains("the run is saved after step"), "{err}");
        write_image(name);
        on(2, folder, &format!("train --resume {run} --device cpu"));
    }
    names.into_iter().for_each(damage_image);
    let line = format!("{train} --epochs 1 --out skipping --skip-bad --json");
    let Outcome { out, .. } = Outcome::of(mpirun(folder, &[(2, &line)]));
    assert!(names.iter().all(|name| out.contains(name)), "{out}");
}

#[test]
fn what_goes_wrong_on_any_rank_is_told_once_and_hangs_none() {
    let folder = with_text();
    let folder = folder.path();
    let train = format!("{TEXT} --batch-size 3 --steps 9 --out run");
    let with = |from: &str, to: &str| train.replace(from, to);
    let absent = with("text.txt", "absent.txt");
    assert_ends(folder, &[(3, &absent)], "absent.txt");
    assert_ends(folder, &[(2, &train), (1, &absent)], "rank 2: error:");
    for (wrong, named) in [("--stepz 9", "--stepz"), ("--steps nine", "nine")] {
        assert_ends(folder, &[(3, &with("--steps 9", wrong))], named);
    }
    let longer = with("--steps 9", "--steps 10");
    assert_ends(
        folder,
        &[(1, &train), (1, &longer)],
        "rank 0: --steps 10, against --steps 9",
    );
    let dropping = with(" --no-dropout", "");
    assert_ends(
        folder,
        &[(1, &train), (1, &dropping)],
        "against --no-dropout",
    );
    let other = format!("{train} --optimizer adamw --lr 0.02").replace("--optimizer nesterov ", "");
    assert_ends(folder, &[(1, &train), (1, &other)], "the step's settings");
    assert!(!folder.join("run").exists());
    let occupied = assert_ends(folder, &[(2, &with("--out run", "--out ."))], "not empty");
    assert!(!occupied.contains("MPI_ABORT"), "{occupied}");
    let wild = with("--steps 9", "--steps 9 --shard-optimizer --lr 1e20");
    assert_ends(folder, &[(2, &wild)], "not finite at step");
}

/// Its gradients fill several buckets.
#[test]
fn a_large_classifier_with_class_weights_trains_as_in_one_process() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let train = "train --model convnext_tiny --device cpu --data photos --image-size 32 --no-dropout --optimizer nesterov --class-weights 1,4 --steps 2";
    json(folder, &format!("{train} --batch-size 6 --out one"));
    let line = format!("{train} --batch-size 3 --recompute all --out two");
    on(2, folder, &line);
    assert_alike(folder, ["one", "two"]);
}

#[test]
fn all_ranks_take_the_plan_of_the_one_with_the_least_memory() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let step = "--model gpt_nano --device cpu --batch-size 4 --json";
    let roomy = together(folder, &[(2, &format!("plan {step}"))]);
    assert_eq!(roomy["recompute"], "none");
    let budget = (number(&roomy["min_mib"]) + number(&roomy["peak_mib"])) as usize / 2;
    let bench = format!("bench {step} --rounds 1");
    let tight = format!("{bench} --memory {budget}MiB");
    let result = together(folder, &[(1, &bench), (1, &tight)]);
    assert_ne!(result["recompute"], "none");
    assert!(number(&result["peak_mib"]) <= budget as f64, "{result}");
}

#[test]
fn ranks_that_would_time_other_steps_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let bench = "bench --model trafficnet --device cpu --batch-size 2";
    for flag in ["--rounds 1", "--profile"] {
        let other = format!("{bench} {flag}");
        assert_ends(folder.path(), &[(1, bench), (1, &other)], flag);
    }
}

/// The only validation case is rank 0's, so the signal reaches a rank that has nothing to evaluate.
#[cfg(target_os = "linux")]
#[test]
fn a_signal_to_an_idle_rank_interrupts_the_evaluation_of_another() {
    use super::signals::{
        assert_saved_before_evaluation, create_long_evaluation, wait_for_evaluation,
    };
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let job = start(directory, 2, create_long_evaluation(directory));
    wait_for_evaluation(directory);
    let (status, err) = signal_a_rank(job, "-USR1");
    assert!(
        status == Some(130) && err.contains("saved after step 2:"),
        "{err}"
    );
    assert_saved_before_evaluation(directory);
}

/// The evaluation is finite, so only the training step that all ranks take and undo shows it.
#[test]
fn weights_that_explode_in_the_last_step_are_dropped_on_all_ranks() {
    let directory = with_text();
    let directory = directory.path();
    let line = format!("{TEXT} --batch-size 3 --shard-optimizer --steps 1 --out run");
    on(2, directory, &line);
    let expected = weights(&directory.join("run"));
    let resume = "train --resume run --device cpu --steps 2 --lr 1e5";
    assert_ends(directory, &[(2, resume)], "training has diverged");
    assert!(weights(&directory.join("run")) == expected);
}
