//! Downloads, from a hub that works and from one that does not.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use crate::hub::{FOLDER, Mishap, sha256};
use crate::install::{MODEL, Outcome};
use crate::user::{CACHE, User, tree};

const FILE: &str = "a model-Q4_K_M.gguf";
const PULL: &str = "pull Owner/Model";

fn etag(user: &User) -> String {
    sha256(&user.hub.state().files[FILE])
}

#[track_caller]
fn assert_pulls(user: &User) -> Outcome {
    let outcome = user.succeeds(PULL);
    assert!(fs::read(outcome.stdout.trim_end()).unwrap() == user.hub.state().files[FILE]);
    outcome
}

#[test]
fn a_model_is_pulled_by_its_first_use_and_then_needs_no_hub() {
    let user = User::new(&[FILE, "a model-Q8_0.gguf"]);
    let answer = |name: &str| user.succeeds(&format!("run {name} abc -n 5 --temp 0")).stdout;
    let expected = user.install.run(&["run", MODEL, "abc", "-n", "5", "--temp", "0"], "").stdout;
    assert_eq!(answer("owner/model"), expected);

    let commit = fs::read_to_string(user.cached("refs/main")).unwrap();
    let link = fs::read_link(user.cached(&format!("snapshots/{commit}/{FILE}"))).unwrap();
    assert_eq!((commit, link), ("1".repeat(40), format!("../../blobs/{}", etag(&user)).into()));
    assert_eq!(user.listed(), ["Owner/Model:Q4_K_M kiln"]);

    user.hub.state().asked.clear();
    for name in ["Owner/Model", "hf.co/OWNER/model:q4_k_m"] {
        assert_eq!(answer(name), expected);
    }
    user.fails("run folder/mistyped.gguf abc", "cannot load folder/mistyped.gguf");
    assert!(user.hub.state().asked.is_empty());
}

#[test]
fn the_standard_settings_hold() {
    let mut user = User::new(&[FILE]);
    user.set("HF_HUB_OFFLINE", "True");
    user.fails(PULL, "HF_HUB_OFFLINE");
    user.fails("run Owner/Model abc", "HF_HUB_OFFLINE");
    assert!(user.hub.state().asked.is_empty());
    user.set("HF_HUB_OFFLINE", 0);
    for (variable, value, cache) in
        [("XDG_CACHE_HOME", "x", "x/huggingface/hub"), ("HF_HOME", "~/y", "y/hub"), ("HF_HUB_CACHE", "z", "z")]
    {
        user.set(variable, value);
        assert!(assert_pulls(&user).stdout.contains(&format!("/{cache}/{FOLDER}/")));
    }
    user.set("HF_HUB_OFFLINE", 1);
    assert_pulls(&user);
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let mut user = User::new(&[]);
    let proxy = User::new(&[]).hub;
    user.set("http_proxy", &proxy.address);
    user.fails(PULL, "no GGUF file");
    assert!(proxy.state().asked[0].starts_with(&format!("get {}/api/", user.hub.address)));
    assert!(user.hub.state().asked.is_empty());
    user.set("NO_PROXY", "example.org, 127.0.0.1");
    user.fails(PULL, "no GGUF file");
    assert_eq!((proxy.state().asked.len(), user.hub.state().asked.len()), (1, 1));
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let mut user = User::new(&[FILE]);
    user.hub.state().token = Some("hf_secret".into());
    user.fails(PULL, "set HF_TOKEN");
    user.install.write(".cache/huggingface/token", "\u{feff}hf_secret\r\n");
    assert_pulls(&user);
    assert!(matches!(&user.hub.state().downloads[..], [head] if !head.contains("secret")));
    user.set("HF_TOKEN", "hf_expired");
    user.fails(PULL, "must be a valid token");
}

#[test]
fn a_download_goes_on_from_where_it_broke() {
    use Mishap::*;
    let mut user = User::new(&[FILE]);
    user.set("HF_HUB_DOWNLOAD_TIMEOUT", 1);
    user.hub.state().mishaps = [CutAfter(1000), Status(503), StallAfter(500), Status(400)].into();
    user.fails(PULL, "400 Bad Request");
    assert_eq!((user.downloads(), user.listed()), (vec![0, 1000, 1000, 1500], vec![]));
    user.hub.state().mishaps = [CutAfter(1), IgnoresRange].into();
    assert_pulls(&user);
    assert_eq!(user.downloads(), [1500, 1501]);
}

#[test]
fn a_full_disk_loses_nothing() {
    let user = User::new(&[FILE]);
    let mut command = user.kiln(PULL);
    let limit = libc::rlimit { rlim_cur: 10_000, rlim_max: 10_000 };
    // SAFETY: the call only reads `limit`, and may be made between fork and exec.
    unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_FSIZE, &limit))) };
    let outcome = Outcome::of(&mut command);
    assert!(outcome.status == 1 && outcome.stderr.contains("is full; free some space"), "{outcome:?}");
    assert!(user.listed().is_empty());
    assert_pulls(&user);
    assert_eq!(user.downloads(), [0, 10_000]);
}

#[test]
fn wrong_bytes_never_become_a_model() {
    let user = User::new(&[FILE]);
    user.hub.state().mishaps = [Mishap::FlipsBit].into();
    user.fails(PULL, "does not match the hub's hash");
    assert!(tree(&user.cached("")).is_empty());

    let blob = user.cached(&format!("blobs/{}", etag(&user)));
    fs::write(blob.with_extension("incomplete"), "not its start").unwrap();
    assert_pulls(&user);
    fs::write(&blob, vec![0; user.hub.state().files[FILE].len()]).unwrap();
    assert!(assert_pulls(&user).stderr.contains("is damaged in the cache"));
    assert_pulls(&user);
    assert_eq!(user.downloads(), [0, 13, 0, 0]);
}

#[test]
fn small_files_are_verified_as_git_names_them() {
    let user = User::new(&[]);
    user.hub.state().files.insert(FILE.into(), "hello\n".into());
    user.hub.state().etags.insert(FILE.into(), "ce013625030ba8dba906f756967f9e9ca394464a".into());
    user.hub.state().mishaps = [Mishap::FlipsBit].into();
    user.fails(PULL, "does not match");
    assert_pulls(&user);
}

#[test]
fn every_part_of_a_split_model_is_needed() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let user = User::new(&[parts[0], parts[1], "m-F16-00001-of-00002.gguf"]);
    user.fails("pull Owner/Model:F16", "no such file as m-F16-00002-of-00002.gguf");
    user.fails("pull Owner/Model:Q2_K", "it has Q8_0, F16");
    let first = user.succeeds("pull Owner/Model:Q8_0").stdout;
    let second = first.trim_end().replace(parts[0], parts[1]);
    assert!(fs::read(&second).unwrap() == user.hub.state().files[parts[1]]);
    assert_eq!(user.listed(), ["Owner/Model:Q8_0 kiln"]);
    fs::remove_file(second).unwrap();
    assert!(user.listed().is_empty());
}

#[test]
fn nothing_that_the_hub_says_leads_out_of_the_cache() {
    let user = User::new(&[]);
    let outside = user.install.path("outside.gguf").display().to_string();
    for name in ["../../../../../../outside.gguf", &outside, "..\\outside.gguf", "C:outside.gguf"] {
        user.hub.state().files = [(name.into(), "bytes".into())].into();
        user.fails(PULL, "has no place in the cache");
    }
    user.hub.state().files = [(FILE.into(), "bytes".into())].into();
    user.hub.state().etags.insert(FILE.into(), "../../../../../outside.gguf".into());
    user.fails(PULL, "as the hash of");
    user.hub.state().commit = "../../../../..".into();
    user.fails(PULL, "as its commit");
    assert!(!user.install.path("outside.gguf").exists() && !user.install.path(CACHE).exists());
}

#[test]
fn a_pull_waits_for_whoever_holds_the_lock_and_takes_their_download() {
    let user = User::new(&[FILE]);
    let lock = format!("{CACHE}/.locks/{FOLDER}/{}.lock", etag(&user));
    user.install.write(&lock, "");
    let lock = File::open(user.install.path(&lock)).unwrap();
    lock.lock().unwrap();
    let mut pull = user.kiln(PULL).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(pull.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().contains("waiting for another program"));
    let blob = user.cached(&format!("blobs/{}", etag(&user)));
    fs::write(&blob, &user.hub.state().files[FILE]).unwrap();
    lock.unlock().unwrap();
    assert!(pull.wait().unwrap().success() && user.downloads().is_empty());
    user.succeeds("rm Owner/Model");
    assert!(blob.exists());
}

#[test]
fn a_checkpoint_is_judged_by_its_settings_before_its_weights_are_fetched() {
    let user = User::new(&["model.safetensors"]);
    user.hub.state().files.insert("config.json".into(), r#"{"model_type": "bert"}"#.into());
    user.fails(PULL, "not \"bert\"; use a GGUF");
    assert_eq!(user.downloads().len(), 1);

    // An edit outlasts a pull, even of a new commit.
    fs::write(user.cached(&format!("snapshots/{}/config.json", "1".repeat(40))), r#"{"model_type": "mine"}"#).unwrap();
    user.hub.state().commit = "2".repeat(40);
    user.fails(PULL, "not \"mine\"");
}
