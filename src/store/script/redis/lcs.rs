//! `LCS`: the longest common subsequence of two strings.

use super::strings::string;
use super::workspace::KeyAccess;
use super::{Arguments, RedisReply, RedisResult, SYNTAX, Workspace, integer, is};

pub fn lcs(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut read = |key| -> RedisResult<Vec<u8>> {
        let value = string(workspace.open(key, KeyAccess::Read)?);
        let value = value.or(Err("ERR The specified keys must contain string values"))?;
        Ok(value.unwrap_or_default().into())
    };
    let (a, b) = (read(arguments[0])?, read(arguments[1])?);
    let (mut wants_len, mut wants_runs, mut with_len, mut least) = (false, false, false, 0);
    let mut words = arguments[2..].iter();
    while let Some(word) = words.next() {
        match &word.to_ascii_uppercase()[..] {
            b"LEN" => wants_len = true,
            b"IDX" => wants_runs = true,
            b"WITHMATCHLEN" => with_len = true,
            _ if is(word, "MINMATCHLEN") => least = integer(words.next().ok_or(SYNTAX)?)?,
            _ => return Err(SYNTAX.into()),
        }
    }
    if wants_len && wants_runs {
        return Err("ERR If you want both the length and indexes, please just use IDX.".into());
    }
    let cells = (a.len() + 1).saturating_mul(b.len() + 1);
    (workspace.reply_room()).spend(cells.saturating_mul(size_of::<u32>()))?;
    let common = common_positions(&a, &b);
    if wants_len {
        return Ok(RedisReply::count(common.len()));
    } else if !wants_runs {
        return Ok(RedisReply::Text(
            common.iter().rev().map(|it| a[it.0]).collect(),
        ));
    }
    let runs = common.chunk_by(|later, earlier| *later == (earlier.0 + 1, earlier.1 + 1));
    let runs = runs.filter(|run| run.len() as i64 >= least).map(|run| {
        let range = |last: usize| {
            RedisReply::List([last + 1 - run.len(), last].map(RedisReply::count).into())
        };
        let len = with_len.then(|| RedisReply::count(run.len()));
        RedisReply::List(
            [range(run[0].0), range(run[0].1)]
                .into_iter()
                .chain(len)
                .collect(),
        )
    });
    Ok(RedisReply::List(vec![
        RedisReply::Text("matches".into()),
        RedisReply::List(runs.collect()),
        RedisReply::Text("len".into()),
        RedisReply::count(common.len()),
    ]))
}

/// Where each byte of the subsequence is in both, last first. Ties go the way they do in Redis.
fn common_positions(a: &[u8], b: &[u8]) -> Vec<(usize, usize)> {
    let at = |i: usize, j: usize| i * (b.len() + 1) + j;
    let mut longest = vec![0_u32; at(a.len(), b.len()) + 1];
    for (i, j) in (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (i, j))) {
        longest[at(i + 1, j + 1)] = match a[i] == b[j] {
            true => longest[at(i, j)] + 1,
            false => longest[at(i, j + 1)].max(longest[at(i + 1, j)]),
        };
    }
    let (mut i, mut j, mut common) = (a.len(), b.len(), Vec::new());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            (i, j) = (i - 1, j - 1);
            common.push((i, j));
        } else if longest[at(i - 1, j)] > longest[at(i, j - 1)] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    common
}
