//! Looks for a small layout. The problem is NP-hard, so it tries two greedy ways in a few orders.

use std::cmp::Reverse;

use super::{Board, Buffer, Layout, Limits};

/// The pairs of buffers that a search may look at, though it always may make four attempts.
const EFFORT: usize = 200_000_000;
/// How often a way's best order is amended.
const ROUNDS: usize = 40;

type Way = fn(&[Buffer], &[usize], Limits) -> Layout;
/// Of a buffer, and the most that is live during its life.
type Priority = fn(&Buffer, u64) -> (u64, u64);

const WAYS: [Way; 2] = [first_fit, lowest_first];
const PRIORITIES: [Priority; 6] = [
    |buffer, _| (buffer.bytes, buffer.life.len() as u64),
    |buffer, crowd| (crowd, buffer.life.len() as u64),
    |buffer, _| (buffer.bytes * buffer.life.len() as u64, 0),
    |buffer, crowd| (crowd, buffer.life.end as u64),
    |buffer, _| (buffer.life.len() as u64, buffer.bytes),
    |buffer, crowd| (crowd, buffer.bytes),
];

impl Layout {
    /// The search ends early once it is within 0.5% of the most that is live at once.
    pub fn new(buffers: &[Buffer], limits: Limits) -> Self {
        let crowds = crowds(buffers, limits.alignment);
        let floor = crowds.iter().copied().max().unwrap_or(0);
        let mut search = Search {
            buffers,
            limits,
            aim: floor + floor / 200,
            attempts: (EFFORT / buffers.len().pow(2).max(1)).max(4),
            best: None,
        };
        let mut tried = [const { Vec::new() }; WAYS.len()];
        for priority in PRIORITIES {
            let mut order: Vec<usize> = (0..buffers.len()).collect();
            order.sort_by_key(|&index| Reverse(priority(&buffers[index], crowds[index])));
            for (way, tried) in WAYS.into_iter().zip(&mut tried) {
                tried.extend(search.attempt(way, order.clone()));
            }
        }
        let leader = |tried: Vec<Attempt>| tried.into_iter().min_by_key(|one| one.layout.bytes);
        let mut leaders: Vec<_> = tried.into_iter().filter_map(leader).collect();
        for _ in 0..ROUNDS {
            let amended = leaders.into_iter().filter_map(|last| search.amend(last));
            leaders = amended.collect();
        }
        search.best.unwrap_or_default()
    }
}

struct Search<'a> {
    buffers: &'a [Buffer],
    limits: Limits,
    aim: u64,
    /// Those that are left.
    attempts: usize,
    best: Option<Layout>,
}

struct Attempt {
    way: Way,
    order: Vec<usize>,
    layout: Layout,
}

impl Search<'_> {
    /// `None` once the search is over.
    fn attempt(&mut self, way: Way, order: Vec<usize>) -> Option<Attempt> {
        let least = self.best.as_ref().map_or(u64::MAX, |best| best.bytes);
        self.attempts = self.attempts.checked_sub(1).filter(|_| least > self.aim)?;
        let layout = way(self.buffers, &order, self.limits);
        if layout.bytes < least {
            self.best = Some(layout.clone());
        }
        Some(Attempt { way, order, layout })
    }

    /// Tries again, with the buffers that stuck out halfway to the front.
    fn amend(&mut self, last: Attempt) -> Option<Attempt> {
        let mut ranked: Vec<_> = last.order.into_iter().enumerate().collect();
        ranked.sort_by_key(|&(rank, index)| {
            match last.layout.offsets[index] + self.buffers[index].bytes > self.aim {
                true => rank / 2,
                false => rank + 1,
            }
        });
        self.attempt(last.way, ranked.into_iter().map(|pair| pair.1).collect())
    }
}

/// For each buffer, the most that is live during its life.
fn crowds(buffers: &[Buffer], alignment: u64) -> Vec<u64> {
    let ticks = buffers.iter().map(|buffer| buffer.life.end).max();
    let mut live = vec![0; ticks.unwrap_or(0)];
    for Buffer { bytes, life } in buffers {
        let bytes = bytes.next_multiple_of(alignment);
        live[life.clone()].iter_mut().for_each(|sum| *sum += bytes);
    }
    let most = |buffer: &Buffer| live[buffer.life.clone()].iter().copied().max();
    buffers.iter().map(|b| most(b).unwrap_or(0)).collect()
}

/// Each buffer in turn takes the lowest gap that holds it.
fn first_fit(buffers: &[Buffer], order: &[usize], limits: Limits) -> Layout {
    let mut board = Board::new(buffers.len(), limits);
    for &index in order {
        board.put(index, board.gap(&buffers[index]), &buffers[index]);
    }
    board.into_layout()
}

/// Stacks them, and always takes the one that comes to lie lowest. Their order settles ties.
fn lowest_first(buffers: &[Buffer], order: &[usize], limits: Limits) -> Layout {
    let mut board = Board::new(buffers.len(), limits);
    let mut waiting: Vec<_> = order.iter().map(|&index| (index, 0)).collect();
    while let Some(next) = (0..waiting.len()).min_by_key(|&place| waiting[place].1) {
        let (index, start) = waiting.remove(next);
        let end = board.put(index, start, &buffers[index]);
        for (other, lowest) in &mut waiting {
            if *lowest < end && buffers[*other].meets(&buffers[index].life) {
                *lowest = limits.first_start(end, buffers[*other].bytes);
            }
        }
    }
    board.into_layout()
}
