//! Numbers as text, the way Redis's Lua writes them.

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

/// Does what [`format`] does for a whole number, which is by far the commonest kind.
pub fn format_integer(number: i64, digits: usize) -> String {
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
        assert_eq!(format_integer(1 << 53, 14), "9.007199254741e+15");
    }
}
