//! Redis's protocol, RESP2.

use super::{Protocol, Received, RunsScripts, SetsKeys};
use crate::Result;

pub struct Redis;

impl Protocol for Redis {
    fn greet(_: &str, out: &mut Vec<u8>) -> Self {
        put_command(&["PING"], out);
        Self
    }

    fn receive(&mut self, input: &mut &[u8], _: &mut Vec<u8>) -> Result<Received> {
        let mut rest = *input;
        let mut values = 1;
        while values > 0 {
            let Some(end) = rest.iter().position(|&byte| byte == b'\n') else {
                return Ok(Received::Nothing);
            };
            let line = str::from_utf8(&rest[..end])?.trim_end();
            let mut length = end + 1;
            match line.split_at_checked(1) {
                Some(("+" | ":", _) | ("$", "-1")) => {}
                Some(("$", size)) => length += size.parse::<usize>()? + 2,
                Some(("*", size)) => values += size.parse::<usize>()?,
                _ => return Err(format!("Redis replied {line:?}").into()),
            }
            let Some(after) = rest.get(length..) else {
                return Ok(Received::Nothing);
            };
            rest = after;
            values -= 1;
        }
        *input = rest;
        Ok(Received::Reply)
    }
}

impl SetsKeys for Redis {
    fn set(&mut self, key: &str, value: &str, out: &mut Vec<u8>) {
        put_command(&["SET", key, value], out);
    }
}

impl RunsScripts for Redis {
    fn load(&mut self, source: &str, out: &mut Vec<u8>) {
        put_command(&["SCRIPT", "LOAD", source], out);
    }

    fn run(&mut self, sha: &str, keys: &[&str], args: &[&str], out: &mut Vec<u8>) {
        let head = ["EVALSHA", sha, &keys.len().to_string()];
        put_command(&[&head, keys, args].concat(), out);
    }
}

fn put_command(words: &[&str], out: &mut Vec<u8>) {
    out.extend(format!("*{}\r\n", words.len()).bytes());
    for word in words {
        out.extend(format!("${}\r\n{word}\r\n", word.len()).bytes());
    }
}
