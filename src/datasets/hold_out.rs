//! Choosing a fifth of the training images for validation: the same ones every time.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

const SHARE: usize = 5;

pub struct Candidate<'a> {
    pub place: usize,
    /// Its file's name, which stays the same whatever folders wrap it.
    pub name: &'a str,
    /// Each once.
    pub classes: &'a [u32],
}

#[derive(Default)]
struct Group {
    places: Vec<usize>,
    classes: Vec<u32>,
    order: [u8; 32],
}

/// The places of those that are held out. `copies` are lists of places that stay on one side.
///
/// Each image is counted under its rarest class, and a fifth of each such lot is taken, in the order of the names'
/// hashes. Every class that has two unlike images ends on both sides, unless it only occurs beside a rarer one.
pub fn choose(candidates: &[Candidate], copies: &[Vec<usize>], class_count: usize) -> Vec<usize> {
    let groups = group(candidates, copies);
    let (mut kept, mut held) = (vec![0_usize; class_count], vec![0_usize; class_count]);
    groups.iter().flat_map(|group| &group.classes).for_each(|class| kept[*class as usize] += 1);
    let mut lots = BTreeMap::<_, Vec<&Group>>::new();
    for group in &groups {
        let rarest = group.classes.iter().map(|class| (kept[*class as usize], *class as usize)).min();
        lots.entry((rarest.is_none(), rarest)).or_default().push(group);
    }
    let (mut chosen, mut seen) = (Vec::new(), 0);
    let share = |images: usize| (images + SHARE / 2) / SHARE;
    let mut take = |group: &Group, only_for: Option<usize>| {
        let leaves_some = group.classes.iter().all(|class| kept[*class as usize] > 1);
        let is_taken = leaves_some && only_for.is_none_or(|class| held[class] == 0);
        for class in group.classes.iter().filter(|_| is_taken) {
            (kept[*class as usize], held[*class as usize]) = (kept[*class as usize] - 1, held[*class as usize] + 1);
        }
        is_taken
    };
    for ((_, rarest), mut lot) in lots {
        lot.sort_by_key(|group| group.order);
        let size: usize = lot.iter().map(|group| group.places.len()).sum();
        // What one lot's rounding leaves over goes to the next.
        let mut wanted = share(seen + size) - share(seen);
        seen += size;
        let mut passed = Vec::new();
        for group in lot {
            if group.places.len() <= wanted && take(group, None) {
                wanted -= group.places.len();
                chosen.extend(&group.places);
            } else {
                passed.push(group);
            }
        }
        passed.sort_by_key(|group| group.places.len());
        let one_more = rarest.and_then(|(_, class)| passed.into_iter().find(|group| take(group, Some(class))));
        chosen.extend(one_more.into_iter().flat_map(|group| &group.places));
    }
    // In a handful of images, each may have a class that no other has. One that shares a class is better than none.
    if chosen.is_empty() {
        let shares_a_class = |group: &&Group| group.classes.iter().any(|class| kept[*class as usize] > 1);
        let smallest = groups.iter().filter(shares_a_class).min_by_key(|group| (group.classes.len(), group.order));
        chosen.extend(smallest.into_iter().flat_map(|group| &group.places));
    }
    chosen
}

fn group(candidates: &[Candidate], copies: &[Vec<usize>]) -> Vec<Group> {
    let places = candidates.iter().map(|it| it.place).chain(copies.iter().flatten().copied());
    let mut leaders: Vec<_> = (0..places.max().map_or(0, |last| last + 1)).collect();
    let leader = |leaders: &mut Vec<usize>, mut place: usize| {
        while leaders[place] != place {
            leaders[place] = leaders[leaders[place]];
            place = leaders[place];
        }
        place
    };
    for pair in copies.iter().flat_map(|copies| copies.windows(2)) {
        let (a, b) = (leader(&mut leaders, pair[0]), leader(&mut leaders, pair[1]));
        leaders[a.max(b)] = a.min(b);
    }
    let mut groups = BTreeMap::<usize, Group>::new();
    for Candidate { place, name, classes } in candidates {
        let new = || Group { order: Sha256::digest(name).into(), ..Group::default() };
        let group = groups.entry(leader(&mut leaders, *place)).or_insert_with(new);
        group.places.push(*place);
        group.classes.extend(*classes);
    }
    for group in groups.values_mut() {
        group.classes.sort_unstable();
        group.classes.dedup();
    }
    groups.into_values().collect()
}
