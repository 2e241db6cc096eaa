//! Weights that are exported, given as a file, or downloaded.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::checkpoints::write_foreign;
use super::metadata::train_classifier;
use super::{Outcome, assert_refused, command, json, photos, smolder};

#[test]
fn a_run_predicts_its_own_classes_and_its_export_predicts_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(
        folder,
        "train --model trafficnet --data photos --batch-size 4 --epochs 30 --device cpu --out run",
    );
    let files = "photos/light/0.ppm photos/dark/3.ppm --device cpu";
    let predictions = json(folder, &format!("predict run {files}"));
    for (prediction, label) in predictions
        .as_array()
        .unwrap()
        .iter()
        .zip(["light", "dark"])
    {
        assert!(prediction["file"].as_str().unwrap().contains(label));
        assert_eq!(prediction["top"][0]["label"], label, "{predictions}");
    }

    json(folder, "export run --out weights.safetensors");
    let permissions = |file| folder.join(file).metadata().unwrap().permissions();
    for file in ["weights.safetensors", "run/model.safetensors"] {
        assert_eq!(permissions(file), permissions("run/run.json"));
    }
    let from_export = json(
        folder,
        &format!("predict --model trafficnet --weights weights.safetensors {files}"),
    );
    assert_eq!(from_export, predictions);
    let exported = fs::read(folder.join("weights.safetensors")).unwrap();
    assert!(
        smolder(folder, "export run --out weights.safetensors")
            .err
            .contains("exists")
    );
    assert_eq!(
        fs::read(folder.join("weights.safetensors")).unwrap(),
        exported
    );

    for (line, named) in [
        ("predict run absent.jpg", "absent.jpg"),
        ("predict run run/run.json", "run.json"),
        ("predict run", "pictures"),
        ("predict photos photos/dark/0.ppm", "run.json"),
        (
            "predict --model gpt2 --pretrained photos/dark/0.ppm",
            "language",
        ),
        ("predict --model resnet18 photos/dark/0.ppm", "--pretrained"),
        (
            "predict --model trafficnet --pretrained photos/dark/0.ppm",
            "no pretrained",
        ),
        ("predict photos/dark/0.ppm photos/dark/1.ppm", "--model"),
        ("export run --out model.ONNX", "model.safetensors"),
        ("export run --out nowhere/weights.safetensors", "nowhere"),
    ] {
        assert_refused(folder, line, named);
    }
    let settings = fs::read_to_string(folder.join("run/run.json")).unwrap();
    for (from, to, named) in [
        ("\"mean\": [", "\"mean\": [1,", "does not fit"),
        ("\"format\": 2", "\"format\": 3", "format is 3"),
        ("{", "", "damaged"),
    ] {
        fs::write(folder.join("run/run.json"), settings.replace(from, to)).unwrap();
        assert_refused(folder, &format!("predict run {files}"), named);
    }
}

/// Serves `files`, by `REPOSITORY/NAME`, as the hub does: with the commit on `HEAD` only, and the
/// bytes behind a redirect. The repository `moved` redirects to `whole`.
fn serve(files: HashMap<&'static str, Vec<u8>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = stream.unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let segments: Vec<_> = request[0].split([' ', '/']).collect();
            let name = segments[segments.len() - 3];
            let path = format!("{}/{name}", segments[3]);
            let (head, body) = match (segments[2], segments[3], files.get(&*path)) {
                ("we", "moved", _) => (
                    format!("307 Moved\r\nlocation: /we/whole/resolve/main/{name}"),
                    &[][..],
                ),
                ("we", _, Some(_)) if segments[0] == "HEAD" => {
                    let commit = "a1".repeat(20);
                    let headers = format!("location: /bytes/{path}\r\nx-repo-commit: {commit}");
                    (format!("302 Found\r\n{headers}"), &[][..])
                }
                ("we", _, Some(_)) => (format!("302 Found\r\nlocation: /bytes/{path}"), &[][..]),
                ("bytes", _, Some(bytes)) => ("200 OK".into(), &bytes[..]),
                _ => ("404 Not Found".into(), &[][..]),
            };
            let headers = format!("content-length: {}\r\nconnection: close", body.len());
            // One write, since the client may close the connection once it has the headers.
            let mut response = format!("HTTP/1.1 {head}\r\n{headers}\r\n\r\n").into_bytes();
            if segments[0] != "HEAD" {
                response.extend(body);
            }
            stream.write_all(&response).unwrap();
        }
    });
    address
}

#[test]
fn hub_weights_are_downloaded_with_their_config_and_cached() {
    let directory = train_classifier("--model trafficnet");
    let directory = directory.path();
    json(directory, "export run --out original");
    let original = fs::read(directory.join("original")).unwrap();
    write_foreign(&original, &directory.join("foreign"), |_| ());
    let config = r#"{"architecture": "trafficnet", "label_names": ["dark", "light"]}"#;
    // A foreign file has no hashes of its training data, so its export differs from the run's.
    fs::write(directory.join("config.json"), config).unwrap();
    json(directory, "export --weights foreign --out described");
    let described = fs::read(directory.join("described")).unwrap();
    let hub = serve(HashMap::from([
        ("whole/model.safetensors", original.clone()),
        (
            "timm/model.safetensors",
            fs::read(directory.join("foreign")).unwrap(),
        ),
        ("timm/config.json", config.into()),
    ]));
    let export = |hub: &str, name: &str, out: &str| {
        let mut command = command(
            directory,
            &format!("export --weights hf:we/{name} --out {out}"),
        );
        command.env("HF_ENDPOINT", hub).env("HF_HOME", directory);
        for name in [
            "HF_HUB_CACHE",
            "HF_TOKEN",
            "ALL_PROXY",
            "HTTP_PROXY",
            "HTTPS_PROXY",
        ] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        Outcome::of(command)
    };
    for (hub, name, out) in [
        (&*hub, "whole", "a"),
        (&hub, "moved", "b"),
        (&hub, "timm", "c"),
        ("no address", "whole", "d"),
        ("no address", "timm", "e"),
    ] {
        let outcome = export(hub, name, out);
        assert!(outcome.success, "{}", outcome.err);
        let expected = if name == "timm" {
            &described
        } else {
            &original
        };
        assert!(
            fs::read(directory.join(out)).unwrap() == *expected,
            "{name}"
        );
    }
    let Outcome { success, err, .. } = export(&hub, "absent", "f");
    assert!(
        !success && err.contains("cannot download we/absent"),
        "{err}"
    );
}
