//! `history/series`: each topic's numbers, summed up in steps of time.

use std::ops::ControlFlow;
use std::slice;

use super::Gather;
use super::first_topics::FirstTopics;
use super::selection::Selection;
use crate::api::{PointJson, Reply, SeriesJson, SeriesList, number_in};
use crate::broker::state::{Audience, Locator, Lookup};
use crate::log::{self, Effort, Message, Offset, Reader, Visited};
use crate::mqtt::position::Position;
use crate::store::{Encoded, WallTime, to_json};

const MAX_TOPICS: usize = 100;
/// The last topics are left out while all together have more points than this.
const MAX_POINTS: usize = 100_000;
/// What it counts as to write a point.
const POINT_EFFORT: u64 = 256;
/// Sums are scaled by this power of two, so that none overflows and no digit is lost.
const SUM_SCALE: f64 = 1.0 / (1u128 << 64) as f64;

pub struct Series {
    field: Option<String>,
    max_points: u64,
    /// The Unix times of `from` and `to`. Those of offsets and counts are the messages' own.
    start: Option<u64>,
    end: Result<u64, Option<Locator>>,
    /// It is laid out when the first number is found.
    grid: Option<Grid>,
    /// Each topic's points are in order of time.
    topics: FirstTopics<Vec<Point>>,
    points: usize,
    /// The JSON of the first topics, once all messages have been seen.
    written: Vec<Vec<u8>>,
}

/// Steps of time, in milliseconds.
#[derive(Clone, Copy)]
struct Grid {
    origin: i64,
    step: u64,
    /// The highest index that any point has.
    top: u64,
}

#[derive(Clone, Copy)]
struct Point {
    index: u64,
    count: u64,
    min: f64,
    max: f64,
    scaled_sum: f64,
    /// The number of the newest message, and its offset.
    last: (Offset, f64),
}

impl Point {
    #[inline]
    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        self.scaled_sum += other.scaled_sum;
        if other.last.0 > self.last.0 {
            self.last = other.last;
        }
    }

    fn to_json(self, grid: Grid) -> PointJson {
        let time = grid.origin.saturating_add_unsigned(self.index * grid.step);
        let mean = self.scaled_sum / self.count as f64 / SUM_SCALE;
        PointJson {
            time: WallTime(time.max(0) as u64),
            count: self.count,
            min: self.min,
            max: self.max,
            mean: mean.clamp(self.min, self.max),
            last: self.last.1,
        }
    }
}

impl Series {
    pub fn new(selection: &Selection, field: Option<String>, max_points: usize) -> Self {
        let now = selection.history.wall();
        let time_of = |position| match position {
            Position::Time(unix_ms) => Some(unix_ms),
            Position::Ago(ms) => Some(now.saturating_sub(ms)),
            Position::Latest => Some(now),
            Position::Earliest | Position::Offset(_) | Position::Last(_) => None,
        };
        Self {
            field,
            max_points: max_points as u64,
            start: time_of(selection.query.from),
            end: time_of(selection.query.to).ok_or(None),
            grid: None,
            topics: FirstTopics::default(),
            points: 0,
            written: Vec::new(),
        }
    }

    /// Returns the time at which the series ends, or `None` if finding it takes another turn.
    fn find_end(
        &mut self,
        reader: &Reader,
        selection: &Selection,
        effort: &mut Effort,
    ) -> Result<Option<u64>, log::Error> {
        if let Err(locator) = &mut self.end {
            let (history, unseen) = (&selection.history, &selection.unseen);
            let (count, below) = (1, unseen.end);
            let audience = Audience {
                history,
                filter: &selection.query.filter,
                readers: slice::from_ref(&selection.rights),
            };
            let locator =
                locator.get_or_insert(Locator::start(Lookup::Last { count, below }, unseen.start));
            if let Some(last) = locator.advance(reader, audience, effort)? {
                let time = reader.time_of(last.offset)?;
                self.end = Ok(time.map_or(0, |time| history.timeline.wall(last.offset, time)));
            }
        }
        Ok(self.end.as_ref().ok().copied())
    }

    /// The smallest whole number of seconds that gives no more points than were asked for.
    fn new_grid(&self, first: u64, end: u64) -> Grid {
        let origin = self.start.unwrap_or(first);
        let seconds = end.saturating_sub(origin).div_ceil(self.max_points * 1000);
        Grid {
            origin: origin as i64,
            step: seconds.max(1) * 1000,
            top: 0,
        }
    }

    #[inline]
    fn add(&mut self, message: &Message<'_>, wall: u64, end: u64, number: f64) {
        let mut grid = self.grid.unwrap_or_else(|| self.new_grid(wall, end));
        let since = u64::try_from(wall as i64 - grid.origin).ok();
        let index = match since.map(|since| since / grid.step) {
            Some(index) if index < self.max_points => index,
            // What was published in the very millisecond of the end closes the last step.
            Some(index) if wall == end && since == Some(self.max_points * grid.step) => index - 1,
            _ => self.widen(&mut grid, wall as i64),
        };
        grid.top = grid.top.max(index);
        self.grid = Some(grid);
        let point = Point {
            index,
            count: 1,
            min: number,
            max: number,
            scaled_sum: number * SUM_SCALE,
            last: (message.offset, number),
        };
        match self.topics.get_mut(message.topic) {
            None => self.topics.insert(message.topic, vec![point]),
            Some(points) => {
                let place = match points.last() {
                    Some(last) if last.index == index => Ok(points.len() - 1),
                    _ => points.binary_search_by_key(&index, |it| it.index),
                };
                match place {
                    Ok(place) => return points[place].merge(&point),
                    Err(place) => points.insert(place, point),
                }
            }
        }
        self.points += 1;
        while (self.topics.len() > MAX_TOPICS || self.points > MAX_POINTS)
            && let Some((_, points)) = self.topics.evict_last()
        {
            self.points -= points.len();
        }
    }

    /// Makes room for a time outside the grid, as a step of the wall clock brings, by starting
    /// earlier and doubling the step as need be. Returns that time's index.
    #[cold]
    fn widen(&mut self, grid: &mut Grid, time: i64) -> u64 {
        let steps = (time - grid.origin).div_euclid(grid.step as i64);
        let (shift, index) = (steps.min(0).unsigned_abs(), steps.max(0).unsigned_abs());
        let (top, mut doublings) = (index.max(grid.top + shift), 0);
        while top >> doublings >= self.max_points {
            doublings += 1;
        }
        *grid = Grid {
            origin: grid.origin - (shift * grid.step) as i64,
            step: grid.step << doublings,
            top: top >> doublings,
        };
        self.points = 0;
        for points in self.topics.values_mut() {
            (points.iter_mut()).for_each(|it| it.index = (it.index + shift) >> doublings);
            points.dedup_by(|later, earlier| {
                let is_same = later.index == earlier.index;
                if is_same {
                    earlier.merge(later);
                }
                is_same
            });
            self.points += points.len();
        }
        index >> doublings
    }

    /// Returns true once all topics are written.
    fn write(&mut self, grid: Grid, effort: &mut Effort) -> bool {
        for (topic, points) in self.topics.iter().skip(self.written.len()) {
            if effort.is_spent() {
                return false;
            }
            effort.spend(POINT_EFFORT * points.len() as u64);
            let points = points.iter().map(|point| point.to_json(grid)).collect();
            self.written.push(to_json(&SeriesJson { topic, points }));
        }
        true
    }
}

impl Gather for Series {
    fn advance(
        &mut self,
        reader: &Reader,
        selection: &mut Selection,
        effort: &mut Effort,
    ) -> Result<bool, log::Error> {
        let Some(end) = self.find_end(reader, selection, effort)? else {
            return Ok(false);
        };
        let (mut unseen, mut gap) = (selection.unseen.clone(), selection.gap);
        _ = reader.visit(
            Some(&selection.query.filter),
            &mut unseen,
            effort,
            |visited| {
                match visited {
                    Visited::Hole => gap = true,
                    Visited::Message(message) => {
                        if self.topics.admits(message.topic)
                            && selection.shows(message)
                            && let Some(number) = number_in(message.payload, self.field.as_deref())
                        {
                            self.add(
                                message,
                                selection.history.timeline.wall_of(message),
                                end,
                                number,
                            );
                        }
                    }
                }
                ControlFlow::Continue(())
            },
        )?;
        (selection.unseen, selection.gap) = (unseen, gap);
        if !selection.unseen.is_empty() {
            return Ok(false);
        }
        let grid = self.grid.unwrap_or_else(|| self.new_grid(end, end));
        self.grid = Some(grid);
        Ok(self.write(grid, effort))
    }

    fn reply(&self, selection: &Selection) -> Reply {
        Reply::success(&SeriesList {
            series: self.written.iter().map(|it| Encoded::new(it)).collect(),
            step: self.grid.map(|grid| grid.step / 1000),
            more: self.topics.has_more(),
            gap: selection.gap,
        })
    }
}
