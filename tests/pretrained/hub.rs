//! Models by name, from a server on this machine that answers as the Hugging Face Hub does.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use nnscript::{Host, Hub, HubFile, Runner};
use nnscript_core::Engine;
use sha2::{Digest, Sha256};

use super::cases;
use crate::harness::{Folder, Outcome, nnscript};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SCRIPT: &str = r#"print(from_pretrained("tiny/LlamaForCausalLM").predict([[1, 2]]).shape)"#;
const PRINTED: &str = "[1, 2, 23]";

#[derive(Clone, Copy, PartialEq)]
enum Weights {
    Whole,
    CutShort,
    Changed,
    Stalled,
}

/// Serves each case as `tiny/CASE`. Weights come by a redirect to another host name, as large files do.
struct Server {
    port: u16,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn start(weights: Weights) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = Arc::clone(&requests);
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                log.lock().unwrap().push(head.to_lowercase());
                answer(stream, &head, port, weights);
            }
        });
        Self { port, requests }
    }

    fn run(&self, home: &Folder, script: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut command = nnscript();
        for name in [
            "HF_HUB_OFFLINE",
            "HF_HUB_CACHE",
            "HF_TOKEN",
            "HF_HUB_ETAG_TIMEOUT",
        ] {
            command.env_remove(name);
        }
        command
            .env("HF_ENDPOINT", format!("http://127.0.0.1:{}/", self.port))
            .env("NO_PROXY", "*");
        command
            .env("HF_HOME", home.path(""))
            .envs(variables.iter().copied());
        Outcome::of(command.args(["-e", script]))
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut stream: TcpStream, head: &str, port: u16, weights: Weights) {
    let words = Vec::from_iter(head.split(' '));
    let send_head = |mut stream: &TcpStream, status: &str, headers: String, length: usize| {
        let ending = format!("Content-Length: {length}\r\nConnection: close\r\n\r\n");
        write!(stream, "HTTP/1.1 {status}\r\n{headers}{ending}").unwrap();
    };
    let (owner, case, name) = match Vec::from_iter(words[1].split('/'))[1..] {
        ["renamed", ..] => {
            let location = format!("Location: {}\r\n", words[1].replace("renamed", "tiny"));
            return send_head(&stream, "307 Moved", location, 0);
        }
        [
            owner @ ("tiny" | "storage"),
            case,
            "resolve",
            "main" | COMMIT,
            name,
        ] => (owner, case, name),
        ["tiny", ..] => {
            return send_head(
                &stream,
                "404 No",
                "X-Error-Code: RevisionNotFound\r\n".into(),
                0,
            );
        }
        _ => return send_head(&stream, "401 Unauthorized", String::new(), 0),
    };
    let Ok(mut body) = fs::read(cases().join(case).join(name)) else {
        return send_head(
            &stream,
            "404 No",
            "X-Error-Code: EntryNotFound\r\n".into(),
            0,
        );
    };
    let length = body.len();
    let hash = format!("{:x}", Sha256::digest(&body));
    let commit = format!("X-Repo-Commit: {COMMIT}\r\n");
    if owner == "tiny" && name.ends_with(".safetensors") {
        let location = format!(
            "Location: http://localhost:{port}{}\r\n",
            words[1].replace("tiny", "storage")
        );
        let linked = format!("X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {length}\r\n");
        return send_head(&stream, "302 Found", [commit, location, linked].concat(), 0);
    }
    send_head(
        &stream,
        "200 OK",
        format!("{commit}ETag: W/\"{}\"\r\n", &hash[..40]),
        length,
    );
    match weights {
        _ if words[0] == "HEAD" => body.clear(),
        _ if owner == "tiny" => {}
        Weights::Whole => {}
        Weights::CutShort => body.truncate(length / 2),
        Weights::Changed => body[length - 1] ^= 1,
        Weights::Stalled => return std::mem::forget(stream),
    }
    stream.write_all(&body).unwrap();
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let server = Server::start(Weights::Whole);
    let home = Folder::new().with("token", "secret\n");
    server.run(&home, SCRIPT, &[]).prints(PRINTED);
    let model = home.path("hub/models--tiny--LlamaForCausalLM");
    assert_eq!(fs::read_to_string(model.join("refs/main")).unwrap(), COMMIT);
    assert!(
        model
            .join("snapshots")
            .join(COMMIT)
            .join("model.safetensors.index.json")
            .is_file()
    );
    let requests = server.take_requests();
    assert!(requests.iter().any(|head| head.contains("/storage/")));
    for head in requests {
        assert_eq!(
            head.contains("bearer secret"),
            !head.contains("/storage/"),
            "{head}"
        );
    }

    server.run(&home, SCRIPT, &[]).prints(PRINTED);
    assert_eq!(
        server.take_requests().len(),
        1,
        "it only asks where the branch is"
    );
    server
        .run(&home, SCRIPT, &[("HF_HUB_OFFLINE", "1")])
        .prints(PRINTED);
    assert!(server.take_requests().is_empty());
    server
        .run(&home, &SCRIPT.replace("tiny", "renamed"), &[])
        .prints(PRINTED);
}

#[test]
fn the_cache_stands_in_for_a_hub_that_does_not_answer() {
    let server = Server::start(Weights::Whole);
    let home = Folder::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let variables = [("HF_ENDPOINT", &*endpoint), ("HF_HUB_ETAG_TIMEOUT", "1")];
    server
        .run(&home, SCRIPT, &variables)
        .fails(&["timeout", "not in the cache"]);
    server.run(&home, SCRIPT, &[]).succeeds();
    server
        .run(&home, SCRIPT, &variables)
        .prints(PRINTED)
        .says(&["did not answer", "cached"]);
}

#[test]
fn a_broken_download_is_named_and_not_kept() {
    let faults = [
        (Weights::CutShort, "try again"),
        (Weights::Changed, "SHA-256"),
        (Weights::Stalled, "timeout"),
    ];
    for (weights, phrase) in faults {
        let home = Folder::new();
        Server::start(weights)
            .run(&home, SCRIPT, &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")])
            .fails(&["cannot get model-00001", "tiny/LlamaForCausalLM", phrase]);
        Server::start(Weights::Whole)
            .run(&home, SCRIPT, &[])
            .prints(PRINTED);
    }
}

#[test]
fn what_the_hub_lacks_is_named() {
    let server = Server::start(Weights::Whole);
    let cases: [(&str, &[&str]); 5] = [
        (r#""private/model""#, &["private/model", "401", "HF_TOKEN"]),
        (r#""tiny/nothing""#, &["tiny/nothing", "config.json"]),
        (
            r#""tiny/BertModel", #{ revision: "v2" }"#,
            &["no revision v2"],
        ),
        (
            r#""tiny/BertModel", #{ revision: "../v2" }"#,
            &["no branch"],
        ),
        (r#""../tiny""#, &["no such folder"]),
    ];
    for (arguments, phrases) in cases {
        server
            .run(
                &Folder::new(),
                &format!("from_pretrained({arguments})"),
                &[],
            )
            .fails(phrases);
    }
}

#[test]
fn an_embedded_script_gets_a_model_only_from_a_hub_that_its_host_grants() {
    struct Quiet;
    impl Host for Quiet {
        fn print(&self, _: &str) {}
    }
    struct Cases;
    impl Hub for Cases {
        fn fetch(&self, file: HubFile, _: &dyn Host) -> nnscript_core::Result<Option<PathBuf>> {
            let path = cases()
                .join(file.model.trim_start_matches("tiny/"))
                .join(file.name);
            Ok(path.exists().then_some(path))
        }
    }
    let runner = Runner::new(&Engine::cpu(), Quiet);
    let refusal = runner.run("script", SCRIPT).unwrap_err().to_string();
    assert!(
        refusal.contains("does not let scripts download"),
        "{refusal}"
    );
    runner.hub(Cases).run("script", SCRIPT).unwrap();
}
