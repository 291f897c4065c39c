//! KITTI: lines of a name and 14 numbers, or 15 with a score.

use super::{
    fields,
    found::{Classes, Found, Frame, Label, Labelled},
    index::{ANY_CLASS, BoxKind, LabelBox, Task},
    lists, text_labels,
    tree::Tree,
};

pub fn read<'a>(tree: &Tree<'a>) -> Option<Found<'a>> {
    let labels = text_labels::find(tree, is_line, false);
    labels.first()?;
    let mut found = Found::new(Task::Detection, "kitti");
    let read = text_labels::read(tree, &labels, &mut found, |_, fields| parse_line(fields));
    let is_ignored = |name: &str| name.eq_ignore_ascii_case("DontCare");
    let names = read.iter().flat_map(|(_, _, objects)| objects).map(|(name, _)| name.as_str());
    found.classes = Classes::sorted(names.filter(|name| !is_ignored(name)));
    for (image, source, objects) in read {
        let boxes = objects.into_iter().map(|(name, edges)| match is_ignored(&name) {
            true => LabelBox { class: ANY_CLASS, edges, kind: BoxKind::Ignored },
            false => LabelBox { class: found.classes.number(&name) as i32, edges, kind: BoxKind::Ordinary },
        });
        let label = Label::Boxes(boxes.collect());
        found.labelled.push(Labelled { image, source, split: None, label, frame: Frame::Pixels });
    }
    lists::apply(tree, &mut found);
    Some(found)
}

/// A YOLO polygon of seven points has as many fields, all of them numbers and none of them pixels.
fn is_line(fields: &[&str]) -> bool {
    parse_line(fields).is_ok_and(|(name, edges)| {
        name.split(' ').any(|word| fields::number(word).is_none())
            || (fields.len() <= 16 && fields::has_area(edges) && edges[2] > 2.0)
    })
}

fn parse_line(fields: &[&str]) -> Result<(String, [f32; 4]), String> {
    let with = |count: usize| {
        let (name, rest) = fields.split_at_checked(fields.len().checked_sub(count).filter(|words| *words > 0)?)?;
        let numbers: Vec<_> = rest.iter().map(|field| fields::number(field)).collect::<Option<_>>()?;
        Some((name.join(" ").trim_matches('"').to_owned(), [3, 4, 5, 6].map(|at| numbers[at] as f32)))
    };
    // A name may end in a number. If that is wrong, the box's bottom is a height in metres, and it has no area.
    let read = with(14).filter(|(_, edges)| fields::has_area(*edges)).or_else(|| with(15)).or_else(|| with(14));
    read.ok_or_else(|| format!("has {} fields, and KITTI's are a name and 14 or 15 numbers", fields.len()))
}
