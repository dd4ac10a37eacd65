//! Numbers as text, the way Redis's Lua writes them.

use super::grisu;

/// A number as a command gets it: a whole one in full, and any other with just enough digits.
pub fn format_argument(number: f64) -> String {
    let sign = if number.is_sign_negative() { "-" } else { "" };
    if number.is_nan() {
        return format!("{sign}nan");
    } else if number.is_infinite() {
        return format!("{sign}inf");
    } else if number.fract() == 0.0 && number.abs() <= (1_u64 << 62) as f64 {
        return (number as i64).to_string();
    }
    let (digits, place) = grisu::digits(number.abs());
    let (digits, zeros) = (digits.to_string(), place.unsigned_abs() as usize);
    let exponent = place + digits.len() as i32 - 1;
    if (0..8).contains(&place) {
        format!("{sign}{digits}{:0<zeros$}", "")
    } else if place < 0 && (place > -7 || exponent.abs() < 4) {
        let padded = format!("{digits:0>width$}", width = zeros + 1);
        let (whole, decimals) = padded.split_at(padded.len() - zeros);
        format!("{sign}{whole}.{decimals}")
    } else {
        let point = if digits.len() > 1 { "." } else { "" };
        format!("{sign}{}{point}{}e{exponent:+}", &digits[..1], &digits[1..])
    }
}

/// A number as a `double` reply has it. Unlike in an argument, zero has a sign and NaN has none.
pub fn format_double(number: f64) -> String {
    match number == 0.0 || number.is_nan() {
        true => format(number, 1),
        false => format_argument(number),
    }
}

/// C's `%.{digits}g`: that many significant digits, without trailing zeros, and with an exponent
/// only where the number is very large or very small.
pub fn format(number: f64, digits: usize) -> String {
    if number.is_nan() {
        return "nan".to_owned();
    }
    let scientific = format!("{number:.*e}", digits - 1);
    let Some((mantissa, Ok(exponent))) = scientific
        .split_once('e')
        .map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>()))
    else {
        return scientific; // This is an infinity, which Rust and C spell alike.
    };
    if (-4..digits as i32).contains(&exponent) {
        let decimals = (digits as i32 - 1 - exponent) as usize;
        trim_zeros(&format!("{number:.decimals$}")).to_owned()
    } else {
        format!("{}e{exponent:+03}", trim_zeros(mantissa))
    }
}

/// Does what [`format`] does for a whole number, which is by far the commonest kind. Lua's are as
/// wide as a pointer.
pub fn format_integer(number: impl Into<i64>, digits: usize) -> String {
    let number = number.into();
    if number.unsigned_abs() < 10_u64.pow(digits as u32) {
        number.to_string()
    } else {
        format(number as f64, digits)
    }
}

fn trim_zeros(decimal: &str) -> &str {
    if decimal.contains('.') {
        decimal.trim_end_matches('0').trim_end_matches('.')
    } else {
        decimal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_printf() {
        for (number, digits, text) in [
            (0.0, 17, "0"),
            (-0.0, 17, "-0"),
            (0.1, 17, "0.10000000000000001"),
            (0.1 + 0.2, 14, "0.3"),
            (1e-4, 14, "0.0001"),
            (1e-5, 17, "1.0000000000000001e-05"),
            (99_999_999_999_999.9, 14, "1e+14"),
            (-1.5e300, 14, "-1.5e+300"),
            (f64::NEG_INFINITY, 14, "-inf"),
        ] {
            assert_eq!(format(number, digits), text);
        }
        assert_eq!(format_integer(-1200, 14), "-1200");
        assert_eq!(format_integer(1_i64 << 53, 14), "9.007199254741e+15");
    }
}
