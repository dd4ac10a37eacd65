//! Reading a script's source before Luau does: the commands that it names, and the places where
//! Luau would make something else of it than Redis's Lua 5.1.
//!
//! Nothing here refuses a script. Whatever is not Lua is left for the compiler to report.

use std::collections::BTreeSet;

/// The global that turns an operand of `..` into what Lua 5.1 would join. The prelude defines it.
const OPERAND: &str = "__operand";
/// The global that, raised to any power, gives that power. The prelude defines it too.
const EXPONENT: &str = "__exponent";

#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenKind {
    Word,
    Number,
    Text,
    Symbol,
}

#[derive(Clone, Copy)]
struct SourceToken<'a> {
    kind: TokenKind,
    text: &'a str,
    start: usize,
}

impl SourceToken<'_> {
    fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether it is a name, a literal or an opening bracket.
    fn starts_value(&self) -> bool {
        const KEYWORDS: &str = "and break do else elseif end for function if in local not or repeat return then until while";
        match self.kind {
            TokenKind::Word => !KEYWORDS.split(' ').any(|it| it == self.text),
            TokenKind::Number | TokenKind::Text => true,
            TokenKind::Symbol => matches!(self.text, "..." | "(" | "{" | "["),
        }
    }
}

/// The tokens of a source, without its comments.
fn tokens(source: &str) -> impl Iterator<Item = SourceToken<'_>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        loop {
            let rest = &source[start..];
            let (kind, len) = match rest.as_bytes() {
                [] => return None,
                [b'-', b'-', ..] => {
                    let line = || rest.find(['\n', '\r']).unwrap_or(rest.len());
                    (
                        None,
                        long_bracket_len(&rest[2..]).map_or_else(line, |len| len + 2),
                    )
                }
                [b'\t'..=b'\r' | b' ', ..] => (None, 1),
                [b'"' | b'\'' | b'`', ..] => (Some(TokenKind::Text), quoted_len(rest.as_bytes())),
                [b'[', ..] => long_bracket_len(rest).map_or((Some(TokenKind::Symbol), 1), |len| {
                    (Some(TokenKind::Text), len)
                }),
                [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
                    (Some(TokenKind::Number), number_len(rest.as_bytes()))
                }
                [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => {
                    (Some(TokenKind::Word), word_len(rest.as_bytes()))
                }
                [b'.', b'.', b'.' | b'=', ..] => (Some(TokenKind::Symbol), 3),
                [b'.', b'.', ..] | [b':', b':', ..] => (Some(TokenKind::Symbol), 2),
                _ => (Some(TokenKind::Symbol), rest.ceil_char_boundary(1)),
            };
            let token = kind.map(|kind| SourceToken {
                kind,
                text: &rest[..len],
                start,
            });
            start += len;
            if token.is_some() {
                return token;
            }
        }
    })
}

fn word_len(text: &[u8]) -> usize {
    (text
        .iter()
        .take_while(|it| it.is_ascii_alphanumeric() || **it == b'_'))
    .count()
}

fn number_len(text: &[u8]) -> usize {
    let mut len = (text
        .iter()
        .take_while(|it| it.is_ascii_digit() || **it == b'.'))
    .count();
    if let [b'e' | b'E', b'+' | b'-', ..] = text[len..] {
        len += 2;
    }
    len + word_len(&text[len..])
}

fn quoted_len(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == text[0] {
            return at;
        }
    }
    text.len()
}

/// The length of `[==[ ... ]==]`, if `text` starts with such a bracket.
fn long_bracket_len(text: &str) -> Option<usize> {
    let inner = text
        .strip_prefix('[')?
        .trim_start_matches('=')
        .strip_prefix('[')?;
    let opening = text.len() - inner.len();
    let closing = text[..opening].replace('[', "]");
    Some(
        inner
            .find(&closing)
            .map_or(text.len(), |at| 2 * opening + at),
    )
}

/// The commands that the source gives to `redis.call` or `redis.pcall` as literals, in upper case.
/// It follows `local call = redis.call`, and `pcall(redis.call, "GET")`.
pub fn named_commands(source: &str) -> BTreeSet<String> {
    let tokens = Vec::from_iter(tokens(source).map(|it| it.text));
    let (mut aliases, mut commands) = (BTreeSet::new(), BTreeSet::new());
    for at in 0..tokens.len() {
        let rest = match tokens[at..] {
            [name, "=", "redis", ".", "call" | "pcall", next, ..] if next != "(" => {
                aliases.insert(name);
                continue;
            }
            ["redis", ".", "call" | "pcall", ref rest @ ..] => rest,
            [name, ref rest @ ..] if aliases.contains(name) => rest,
            _ => continue,
        };
        if let ["(" | ",", literal, "," | ")", ..] = rest
            && literal.starts_with(['"', '\''])
        {
            commands.insert(literal.trim_matches(['"', '\'']).to_uppercase());
        }
    }
    commands
}

/// Lua 5.1 reads CR, LF, or one of each in either order as one line feed, in a long string too.
pub fn with_line_feeds(mut source: &str) -> String {
    let mut result = String::with_capacity(source.len());
    while let Some(at) = source.find(['\n', '\r']) {
        let is_pair = matches!(source.get(at..at + 2), Some("\r\n" | "\n\r"));
        result.extend([&source[..at], "\n"]);
        source = &source[at + 1 + usize::from(is_pair)..];
    }
    result + source
}

/// The line of the first `-0`. Lua 5.1 keeps one constant for both zeros in each function, so
/// whichever comes first decides the sign of all the others. Luau keeps them apart.
pub fn line_of_negative_zero(source: &str) -> Option<usize> {
    let (mut follows_value, mut is_negated) = (false, false);
    for token in tokens(source) {
        if is_negated && token.kind == TokenKind::Number && token.text.parse() == Ok(0.0) {
            return Some(1 + source[..token.start].matches('\n').count());
        }
        is_negated = token.text == "-" && !follows_value;
        follows_value = match token.text {
            "(" | "{" | "[" => false,
            ")" | "}" | "]" => true,
            _ => token.starts_value(),
        };
    }
    None
}

/// The run of arithmetic that is being read at one depth of brackets. All that binds more tightly
/// than `..` belongs to it, so it is one operand of that.
#[derive(Clone, Copy, Default)]
struct Operand {
    /// Where it starts and, so far, ends.
    span: Option<(usize, usize)>,
    is_only_text: bool,
    /// Whether its last token completes a value, so that another value would start a statement.
    is_complete: bool,
    is_joined: bool,
}

/// Rewrites a source so that Luau runs it as Lua 5.1 would. Every token keeps its line.
///
/// Luau's `..` writes up to 17 digits of a number where Lua 5.1 writes 14, and no metamethod can
/// change that, so its operands are wrapped in a call. And `\x`, `\u` and `\z` are plain letters in 5.1.
/// For a constant power Luau multiplies or takes a root, which rounds otherwise, so none stays constant.
pub fn as_in_lua_5_1(source: &str) -> String {
    // Each edit is a position, how many bytes to leave out there, and what to put in.
    let mut edits = Vec::new();
    let wrap = |operand: Operand, edits: &mut Vec<_>| {
        if let Some((start, end)) = operand
            .span
            .filter(|_| operand.is_joined && !operand.is_only_text)
        {
            edits.extend([(start, 0, format!(" {OPERAND}(")), (end, 0, ")".into())]);
        }
    };
    let (mut operand, mut outer) = (Operand::default(), Vec::new());
    for token in tokens(source) {
        let is_suffix = token.kind == TokenKind::Text || matches!(token.text, "(" | "{" | "[");
        let is_operator = matches!(
            token.text,
            "+" | "-" | "*" | "/" | "%" | "^" | "#" | "not" | "." | ":"
        );
        let is_part = token.starts_value() || is_operator;
        if !is_part || operand.is_complete && token.starts_value() && !is_suffix {
            operand.is_joined |= token.text == "..";
            wrap(std::mem::take(&mut operand), &mut edits);
            operand.is_joined = token.text == "..";
        }
        let is_closing = matches!(token.text, ")" | "}" | "]");
        if is_closing {
            operand = outer.pop().unwrap_or_default();
        }
        if is_part || is_closing {
            operand.is_only_text = operand.span.is_none() && token.kind == TokenKind::Text;
            operand.span = Some((operand.span.map_or(token.start, |it| it.0), token.end()));
            operand.is_complete = !is_operator;
        }
        if matches!(token.text, "(" | "{" | "[") {
            outer.push(std::mem::take(&mut operand));
        } else if token.text == "^" && !source[token.end()..].starts_with('=') {
            edits.push((token.end(), 0, format!("{EXPONENT}^")));
        } else if token.text.starts_with(['"', '\'']) {
            edits.extend(newer_escapes(token.text).map(|at| (token.start + at, 1, String::new())));
        }
    }
    wrap(operand, &mut edits);
    edits.sort_by_key(|it| it.0);
    let (mut result, mut copied) = (String::with_capacity(source.len()), 0);
    for (at, left_out, text) in edits {
        result.extend([&source[copied..at], &text]);
        copied = at + left_out;
    }
    result + &source[copied..]
}

/// Where a quoted string has the backslash of an escape that came after Lua 5.1.
fn newer_escapes(text: &str) -> impl Iterator<Item = usize> {
    let mut bytes = text.bytes().enumerate();
    std::iter::from_fn(move || {
        loop {
            let (at, _) = bytes.find(|it| it.1 == b'\\')?;
            if let (_, b'x' | b'u' | b'z') = bytes.next()? {
                return Some(at);
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operand_of_a_concatenation_is_wrapped_and_nothing_else() {
        for (source, expected) in [
            ("return'a'..b", "return'a'..<b>"),
            (
                "x = a + 1 .. -b.c[d .. 2]:e() y = 1",
                "x = <a + 1> .. <-b.c[<d> .. <2>]:e()> y = 1",
            ),
            (
                "f(a, 1e-3 .. g'x' == c .. ...)",
                "f(a, <1e-3> .. <g'x'> == <c> .. <...>)",
            ),
            (
                "if a then b() c = #t .. [[..]] end",
                "if a then b() c = <#t> .. [[..]] end",
            ),
            (
                "a = b --[=[ .. ]=] -- c .. d\n .. '\\'..' f()",
                "a = <b> --[=[ .. ]=] -- c .. d\n .. '\\'..' f()",
            ),
            (
                "t = {[k .. 1] = (a) .. f(function() return b end)}",
                "t = {[<k> .. <1>] = <(a)> .. <f(function() return b end)>}",
            ),
            ("x = a^-3 .. b", "x = <a^__exponent^-3> .. <b>"),
            (r"return '\x41\\x\65'", r"return 'x41\\x\65'"),
        ] {
            let expected = expected.replace('<', " __operand(").replace('>', ")");
            assert_eq!(as_in_lua_5_1(source), expected);
        }
    }

    #[test]
    fn commands_are_found_where_they_are_literals() {
        let source = r#"local run = redis.pcall -- redis.call("COMMENT")
            local n = redis.call('get', "redis.call('TEXT')") run("zadd", n) n("NOT", 1)
            pcall(redis.call, "LLEN") redis.call("H" .. n) redis.call(n)"#;
        assert!(named_commands(source).iter().eq(["GET", "LLEN", "ZADD"]));
    }

    #[test]
    fn any_text_can_be_read() {
        let parts = [
            "..", "'", "\\", "é", "[=[", "]=]", "--", "\n", "(", ")", "a", "1e", "x", ".", " ",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let source = String::from_iter((0..12).filter_map(|_| rng.choice(parts)));
            named_commands(&source);
            line_of_negative_zero(&with_line_feeds(&source));
            assert_eq!(
                as_in_lua_5_1(&source).matches('\n').count(),
                source.matches('\n').count()
            );
        }
    }
}
