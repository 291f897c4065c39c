//! Generated specs. `PROPTEST_CASES` makes the run longer.

use proptest::{prelude::*, sample::Index};

use super::{every_action::usual_job, *};

/// Text that YAML, protobuf or a placeholder would be tempted to read.
const TEXT: &str = r#"(null|~|yes|0x1|1e3|1_0|\.inf|<<|=|__A__|\{train\}|\$\{a\}|[-:#&*!|>'"%@`?,\[\]{}\\ \t\r\n\x00\x1b\x7f\u{85}\u{2028}\u{feff}a0.é]){0,4}"#;

fn any_value() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        prop::sample::select(vec![
            json!(null),
            json!(true),
            json!(0),
            json!(-1),
            json!(2),
            json!(u64::MAX),
            json!(1e300)
        ]),
        any::<i64>().prop_map(Value::from),
        (-999..999, -9..9).prop_map(|(digits, power)| json!(format!("{digits}e{power}").parse::<f64>().unwrap())),
        TEXT.prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((prop_oneof![TEXT, "key|value|[ab]"], inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// JSON pointers to every part of `value`.
fn places(value: &Value, at: &str) -> Vec<String> {
    let inner: Vec<_> = match value {
        Value::Object(members) => {
            members.iter().flat_map(|(name, part)| places(part, &format!("{at}/{name}"))).collect()
        }
        Value::Array(items) => {
            (0..).zip(items).flat_map(|(index, part)| places(part, &format!("{at}/{index}"))).collect()
        }
        _ => Vec::new(),
    };
    [at.to_owned()].into_iter().chain(inner).collect()
}

proptest! {
    #[test]
    fn yaml_reads_back_as_it_was_given(value in any_value()) {
        let spec = json!({ "a": value });
        let text = render::yaml(&spec).unwrap();
        prop_assert_eq!(serde_saphyr::from_str::<Value>(&text).map_err(|error| error.to_string()), Ok(spec), "{}", text);
    }

    #[test]
    fn no_value_adds_a_line_or_a_control_character_to_a_protobuf_spec(text in TEXT) {
        let rendered = render::protobuf(json!({ "a": text })).unwrap();
        prop_assert!(!rendered.strip_suffix('\n').unwrap().contains(|c: char| c.is_ascii_control()), "{rendered:?}");
    }

    #[test]
    fn a_changed_spec_is_refused_with_a_reason_or_is_accepted_again(
        [release, network, action, place]: [Index; 4],
        value in any_value(),
        trusted: bool,
    ) {
        let release = release.get(&CATALOG.releases()).clone();
        let network = CATALOG.network(&release, network.get::<String>(&CATALOG.network_names(&release))).unwrap();
        let actions: Vec<_> = network.actions().collect();
        let mut job = usual_job(&network, action.get::<&Action>(&actions)).with(|job| job.trusted = trusted);
        let places = places(&job.spec, "");
        if let Some(part) = job.spec.pointer_mut(place.get::<String>(&places)) {
            *part = value;
        }
        match job.launch() {
            Err(reason) => prop_assert!(!reason.is_empty()),
            Ok(invocation) => {
                let is_yaml = invocation.files.first().is_some_and(|(file, _)| file.ends_with(".yaml"));
                prop_assert!(!is_yaml || job.spec_text.is_some() || job.yaml().is_object());
                // A resume and a retry submit the stored spec anew.
                let prepared = job.prepare().unwrap();
                let again = job.spec(prepared.spec.clone()).prepare();
                prop_assert_eq!(again.map(|again| (again.gpus, again.nodes)), Ok((prepared.gpus, prepared.nodes)));
            }
        }
    }
}
