//! An SVG bar chart of the rates in which Caddis is compared with a peer.

use super::Measured;
use super::table::rounded;
use crate::scenarios::BROKERS;
use crate::server::Program;

const COLUMNS: usize = 3;
const PANEL_WIDTH: usize = 300;
const PANEL_HEIGHT: usize = 104;
const MARGIN: usize = 16;
const ROW_HEIGHT: usize = 19;
const LABEL_WIDTH: usize = 72;
const LONGEST_BAR: f64 = 140.0;

/// One panel for each scenario, on a scale of its own.
pub fn draw(measured: &[Measured]) -> String {
    let panels: Vec<_> = measured.iter().map(panel).collect();
    let width = COLUMNS * PANEL_WIDTH + MARGIN;
    let height = panels.len().div_ceil(COLUMNS) * PANEL_HEIGHT + MARGIN;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         height='{height}' font-family='sans-serif' font-size='12' fill='#1f2328'>\n\
         <title>Messages a second of Caddis and its peers. Longer is better.</title>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n"
    );
    for (index, panel) in panels.iter().enumerate() {
        let x = MARGIN + index % COLUMNS * PANEL_WIDTH;
        let y = MARGIN + index / COLUMNS * PANEL_HEIGHT;
        svg += &format!("<g transform='translate({x} {y})'>\n{panel}</g>\n");
    }
    svg + "</svg>\n"
}

fn panel((scenario, record): &Measured) -> String {
    let bar = |program| Some((program, record.row(program)?.headline()?.1));
    let bars: Vec<_> = BROKERS.into_iter().filter_map(bar).collect();
    let highest = bars.iter().map(|&(_, rate)| rate).fold(0.0, f64::max);
    let mut svg = format!(
        "<text y='12' font-weight='bold'>{}</text>\n",
        scenario.title
    );
    for (row, (program, rate)) in bars.into_iter().enumerate() {
        let (top, length) = (22 + row * ROW_HEIGHT, LONGEST_BAR * rate / highest);
        let (baseline, end) = (top + 11, LABEL_WIDTH as f64 + length + 5.0);
        let colour = match program {
            Program::Caddis => "#0b7a75",
            _ => "#aab2bb",
        };
        svg += &format!(
            "<text y='{baseline}'>{}</text>\
             <rect x='{LABEL_WIDTH}' y='{top}' width='{length:.1}' height='14' fill='{colour}'/>\
             <text x='{end:.1}' y='{baseline}'>{}</text>\n",
            program.name(),
            rounded(rate),
        );
    }
    svg
}
