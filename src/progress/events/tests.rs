use std::{
    fs::{self, File},
    io::{Cursor, Read, Seek, SeekFrom, Write},
    os::unix::fs::symlink,
    path::PathBuf,
};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{
    record::{MAX_RECORD_BYTES, checksum},
    *,
};
use crate::{
    domain::{ids::JobId, search::Goal, time::Timestamp},
    progress::{Axis, Cache, Files, Look, Progress, tests::pairs},
};

fn framed(body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), body, &checksum(body)].concat()
}

fn varint(number: u64) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}

fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}

fn event(tag: &str, step: i64, value: f32) -> Vec<u8> {
    let value = [&field(1, tag.as_bytes())[..], &[0x15], &value.to_le_bytes()].concat();
    [vec![0x10], varint(step.cast_unsigned()), field(5, &field(1, &value))].concat()
}

fn records(tag: &str, values: &[(i64, f32)]) -> Vec<u8> {
    values.iter().flat_map(|(step, value)| framed(&event(tag, *step, *value))).collect()
}

struct Job {
    root: tempfile::TempDir,
    results: PathBuf,
    cache: Cache,
    id: JobId,
}

impl Job {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let results = root.path().join("results");
        fs::create_dir(&results).unwrap();
        Self { root, results, cache: Cache::default(), id: JobId::random() }
    }

    fn append(&self, path: &str, bytes: &[u8]) {
        let path = self.results.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::options().create(true).append(true).open(path).unwrap().write_all(bytes).unwrap();
    }

    fn note(&self, attempt: u32) {
        note_origin(&Folder::open(&self.results).unwrap(), &self.root.path().join("notes"), attempt).unwrap();
    }

    fn look(&self, look: Look) -> Arc<Progress> {
        let (results, notes) = (Folder::open(&self.results).unwrap(), self.root.path().join("notes"));
        let files =
            Files { status: results.open_file("status.json").ok(), resumes: &[], events: Some((&results, &notes)) };
        self.cache.read(self.id, files, look).unwrap().unwrap_or_default()
    }

    /// As `name: x=value x=value`.
    fn curves(&self) -> Vec<String> {
        let text = |curve| pairs(curve).iter().map(|(x, value)| format!(" {x}={value}")).collect::<String>();
        let progress = self.look(Look::Whole);
        progress.scalars().map(|(name, curve)| format!("{name}:{}", text(curve))).collect()
    }
}

fn sample(writer: &str) -> Job {
    Job {
        results: Path::new(env!("CARGO_MANIFEST_DIR")).join("src/progress/events/samples").join(writer),
        ..Job::new()
    }
}

#[test]
fn what_pytorch_and_tensorboardx_write_is_read_under_its_tags() {
    let mut expected = vec![
        "Loss/train: 0=0.9 100=0.5 200=0.1",
        "acc/train: 0=0.1 1=0.5 2=0.9",
        "acc/val: 0=0 1=0.25 2=0.5",
        "hparam/best: 0=0.75",
        "no_step: 0=0 1=1 2=2",
    ];
    assert_eq!(sample("tensorboardx").curves(), expected);
    expected.extend(["double: 7=0.3333333333333333", "new: 7=0.1"]);
    expected.sort();
    assert_eq!(sample("torch").curves(), expected);
    let progress = sample("torch").look(Look::Brief);
    assert_eq!((progress.position(), progress.scalars["no_step"].axis), ((None, Some(200)), Axis::Line));
}

#[test]
fn lightning_gives_its_epoch_and_not_its_placeholder() {
    let job = sample("lightning");
    assert_eq!(job.curves()[1..], ["train_loss: 0=0 1=1 2=2 3=3", "val_loss: 1=1 3=0.5"]);
    assert_eq!(job.look(Look::Brief).position(), (Some(1.0), Some(3)));
}

#[test]
fn the_two_folders_of_keras_stay_apart() {
    for writer in ["keras2", "keras3"] {
        let mut curves = sample(writer).curves();
        curves.retain(|curve| curve != "epoch_learning_rate: 0=0 1=0");
        let both = ["train/epoch_loss: 0=1 1=1", "validation/epoch_loss: 0=4 1=4"];
        assert_eq!(curves, [&["evaluation_loss_vs_iterations: 1=4 2=4"], &both[..]].concat(), "{writer}");
    }
}

#[test]
fn a_later_attempt_goes_on_with_the_same_curves_from_whatever_folder() {
    let job = Job::new();
    job.append("logs/old/train/a.tfevents", &records("loss", &[(0, 9.0), (50, 9.0)]));
    // Seen while the job is being staged.
    assert_eq!(job.curves().len(), 1);
    job.note(SENT);
    assert!(job.curves().is_empty());
    job.append("logs/9/train/a.tfevents", &records("loss", &[(0, 1.0), (1, 1.0), (2, 1.0), (3, 1.0)]));
    job.append("logs/9/val/a.tfevents", &records("loss", &[(0, 5.0)]));
    job.note(1);
    job.append("logs/10/train/a.tfevents", &records("loss", &[(2, 2.0)]));
    assert_eq!(job.curves(), ["train/loss: 0=1 1=1 2=2", "val/loss: 0=5"]);
    job.note(2);
    job.append("logs/9/train/0.tfevents", &records("loss", &[(1, 3.0)]));
    job.append("logs/9/val/0.tfevents", &records("loss", &[(1, 6.0)]));
    assert_eq!(job.curves(), ["train/loss: 0=1 1=3", "val/loss: 0=5 1=6"]);
}

#[test]
fn within_one_attempt_no_value_is_lost() {
    let job = Job::new();
    job.append("rank0.tfevents", &records("a", &[(1, 1.0), (2, 2.0)]));
    job.append("rank1.tfevents", &records("a", &[(1, 3.0), (2, 4.0)]));
    job.append("runs/fold0/tb/a.tfevents", &records("b", &[(1, 1.0)]));
    job.append("runs/fold1/tb/a.tfevents", &records("b", &[(1, 2.0)]));
    job.append("runs/c_ablation/a.tfevents", &records("c", &[(2, 1.0), (1, 2.0)]));
    assert_eq!(job.curves(), ["a: 1=1 1.5=3 2=2 2.5=4", "c: 2=1 2.5=2", "fold0/b: 1=1", "fold1/b: 1=2"]);
}

#[test]
fn the_status_file_keeps_its_curves_and_counters() {
    let job = Job::new();
    job.append("a.tfevents", &[records("val_loss", &[(500, 0.1)]), records("lr", &[(500, 0.5)])].concat());
    job.append("status.json", b"{\"max_step\": 1000}\n");
    assert_eq!(job.look(Look::Brief).share_done(), Some(0.5));
    job.append("status.json", b"{\"epoch\": 1, \"kpi\": {\"val_loss\": 0.3}}\n");
    let summary = serde_json::to_string(&job.look(Look::Brief).summary()).unwrap();
    for progress in [&*job.look(Look::Brief), &serde_json::from_str(&summary).unwrap()] {
        assert_eq!(progress.scalars().map(|(name, _)| name).collect::<Vec<_>>(), ["lr"]);
        assert_eq!((progress.position(), pairs(&progress.kpi["val_loss"])), ((Some(1.0), None), vec![(1.0, 0.3)]));
        assert_eq!(progress.best_epoch("lr", Goal::Max), None);
    }
}

#[test]
fn damage_costs_only_what_it_touches_and_nothing_outside_is_read() {
    let job = Job::new();
    let whole = records("a", &[(1, 1.0), (2, 2.0), (3, 3.0)]);
    let (mut bad_value, mut bad_length) = (whole.clone(), records("b", &[(1, 1.0), (2, 2.0)]));
    bad_value[whole.len() / 2] ^= 1;
    bad_length[whole.len() / 3] ^= 1;
    job.append("a.tfevents", &bad_value);
    job.append("b.tfevents", &bad_length);
    File::create(job.results.join("sparse.tfevents")).unwrap().set_len(1 << 39).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, job.results.join("pipe.tfevents"), rustix::fs::Mode::RWXU).unwrap();
    let outside = job.root.path().join("outside.tfevents");
    fs::write(&outside, records("outside", &[(1, 1.0)])).unwrap();
    symlink("..", job.results.join("up")).unwrap();
    assert_eq!(job.curves(), ["a: 1=1 3=3", "b: 1=1"]);

    fs::write(job.results.join("a.tfevents"), records("c", &[(1, 1.0), (2, 2.0), (3, 3.0)])).unwrap();
    fs::remove_file(job.results.join("b.tfevents")).unwrap();
    symlink(outside, job.results.join("b.tfevents")).unwrap();
    assert_eq!(job.curves(), ["c: 1=1 2=2 3=3"]);
}

#[test]
fn only_what_was_appended_is_read_and_a_large_record_never() {
    struct Counted<'a>(Cursor<&'a [u8]>, usize);
    impl Read for Counted<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).inspect(|bytes| self.1 += bytes)
        }
    }
    impl Seek for Counted<'_> {
        fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
            self.0.seek(to)
        }
    }
    let old = records("a", &[(1, 1.0); 1000]);
    let bytes = [&old[..], &framed(&vec![7; 20 * MAX_RECORD_BYTES as usize]), &records("a", &[(2, 2.0)])].concat();
    let (mut file, mut offset, mut steps) = (Counted(Cursor::new(&bytes), 0), old.len() as u64, Vec::new());
    record::read(&mut file, &mut offset, bytes.len() as u64, &mut { u64::MAX }, |it| steps.push(it.step)).unwrap();
    assert_eq!((steps, offset), (vec![2], bytes.len() as u64));
    assert!(file.1 < 5000, "{}", file.1);
}

#[test]
fn ten_thousand_files_are_read_a_bounded_step_at_a_time_or_all_at_once() {
    let job = Job::new();
    for step in 0..10_000 {
        let cut = &records("a", &[(0, 0.0)])[..20];
        job.append(&format!("runs/{step}.tfevents"), &[&records("a", &[(step, step as f32)]), cut].concat());
    }
    let (results, mut events, mut looks) = (Folder::open(&job.results).unwrap(), Events::default(), 0);
    while looks == 0 || events.is_behind() {
        events.look(&results, &job.root.path().join("notes"), Effort::BRIEF);
        looks += 1;
    }
    assert_eq!(looks, 10_000 / Effort::BRIEF.files);
    let at_rest = Look::Once(Timestamp(1));
    assert_eq!(pairs(&job.look(at_rest).scalars["a"]), pairs(&events.curves["a"]));
    assert_eq!((events.curves["a"].latest(), events.curves["a"].len() <= MAX_POINTS), (Some(9999.0), true));
    job.append("runs/found/last/a.tfevents", &records("b", &[(1, 1.0)]));
    assert_eq!([at_rest, Look::Once(Timestamp(2))].map(|look| job.look(look).scalars.len()), [1, 2]);
    fs::remove_dir_all(job.results.join("runs")).unwrap();
    assert!(job.curves().is_empty());
}

#[test]
fn many_long_curves_take_bounded_memory_and_keep_the_plainest_names_and_their_best() {
    let job = Job::new();
    let values: Vec<_> = (0..1500).map(|step| (step, (step - 777_i64).abs() as f32)).collect();
    for layer in 0..300 {
        job.append("a.tfevents", &records(&format!("gradient/layer{layer}"), &values));
    }
    job.append("a.tfevents", &records("val_loss", &values));
    let mut events = Events::default();
    events.look(&Folder::open(&job.results).unwrap(), &job.root.path().join("notes"), Effort::WHOLE);
    assert!(events.parts().map(|(.., part)| part.len()).sum::<usize>() <= MAX_VALUES);
    assert_eq!((events.curves.len(), events.curves["val_loss"].best(Goal::Min)), (MAX_METRICS, Some((0.0, Some(777)))));
}

fn parsed(bytes: &[u8], offset: &mut u64) -> Vec<(String, i64, u32)> {
    let mut all = Vec::new();
    let found = |it: record::Scalar| all.push((it.tag.to_owned(), it.step, (it.value as f32).to_bits()));
    record::read(Cursor::new(bytes), offset, bytes.len() as u64, &mut { u64::MAX }, found).unwrap();
    all
}

fn scalars() -> impl Strategy<Value = Vec<(String, i64, u32)>> {
    let value = prop_oneof![any::<f32>(), Just(f32::INFINITY), Just(f32::NAN)].prop_map(f32::to_bits);
    vec(("[ab]|.{0,9}", prop_oneof![0..5_i64, any::<i64>()], value), 1..12)
}

fn written(scalars: &[(String, i64, u32)]) -> Vec<u8> {
    scalars.iter().flat_map(|(tag, step, bits)| records(tag, &[(*step, f32::from_bits(*bits))])).collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_file_cut_anywhere_gives_every_scalar_once(scalars in scalars(), cut: prop::sample::Index) {
        let (bytes, mut offset) = (written(&scalars), 0);
        let first = parsed(&bytes[..cut.index(bytes.len())], &mut offset);
        prop_assert_eq!([first, parsed(&bytes, &mut offset)].concat(), scalars);
    }

    #[test]
    fn a_changed_byte_never_gives_a_wrong_scalar(scalars in scalars(), at: prop::sample::Index, change in 1..=255_u8) {
        let mut bytes = written(&scalars);
        *at.get_mut(&mut bytes) ^= change;
        let found = parsed(&bytes, &mut 0);
        prop_assert!(found.len() < scalars.len() && found.iter().all(|scalar| scalars.contains(scalar)));
    }

    #[test]
    fn any_events_with_sound_checksums_give_ordered_curves(
        scalars in scalars(),
        changes in vec(any::<(prop::sample::Index, u8)>(), 12),
        folders in vec("(([ab]|a_b|train)/){0,3}", 12),
    ) {
        let job = Job::new();
        for (((tag, step, bits), (at, byte)), folder) in scalars.iter().zip(changes).zip(folders) {
            let mut changed = event(tag, *step, f32::from_bits(*bits));
            let sound = framed(&changed);
            *at.get_mut(&mut changed) = byte;
            job.append(&format!("{folder}tfevents"), &[framed(&changed), sound].concat());
        }
        let progress = job.look(Look::Whole);
        prop_assert!(!progress.scalars.is_empty());
        for points in progress.scalars.values().map(Curve::points) {
            prop_assert!(points.is_sorted_by(|a, b| a.x <= b.x) && points.iter().all(|point| point.x >= -1.0));
        }
    }
}
