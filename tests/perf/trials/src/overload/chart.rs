//! The SVG line chart of goodput against offered load, in the style of the benchmark's chart.

use super::load::ClientKind;

// All in pixels.
const WIDTH: u32 = 720;
const HEIGHT: u32 = 420;
const MARGIN: f64 = 16.0;
const PLOT_LEFT: f64 = 64.0;
const PLOT_WIDTH: f64 = 630.0;
const PLOT_BOTTOM: f64 = 370.0;
const PLOT_HEIGHT: f64 = 270.0;
const LEGEND_COLUMN_WIDTH: f64 = 280.0;
const LINE_HEIGHT: f64 = 22.0;

// As multiples of capacity.
const MAX_OFFERED_RATIO: f64 = 4.0;
const OFFERED_STEP: f64 = 0.5;
const GOODPUT_STEP: f64 = 0.25;

const SUBJECT_COLOR: &str = "#0969da";
const BASELINE_COLOR: &str = "#6e7781";
const GRID_COLOR: &str = "#d0d7de";

/// One measurement. Both values are multiples of capacity.
#[derive(Clone, Copy)]
pub struct Point {
    pub offered_ratio: f64,
    pub goodput_ratio: f64,
}

/// The measurements of one client against one `r-server`.
pub struct Series {
    pub client: ClientKind,
    pub is_baseline: bool,
    pub points: Vec<Point>,
}

/// Maps points to pixels.
struct Axes {
    goodput_step_count: u32,
}

pub fn draw_chart(all_series: &[Series]) -> String {
    let max_goodput_ratio = all_series
        .iter()
        .flat_map(|series| &series.points)
        .map(|point| point.goodput_ratio)
        .fold(1.0, f64::max);
    let axes = Axes {
        goodput_step_count: (max_goodput_ratio / GOODPUT_STEP).ceil() as u32,
    };

    let mut elements = axes.draw_grid();
    elements.extend(
        all_series
            .iter()
            .flat_map(|series| axes.draw_series(series)),
    );
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{MARGIN}" y="27" font-size="16" font-weight="bold">Decisions per second, as a percentage of capacity</text>
{}
</svg>
"#,
        elements.join("\n")
    )
}

impl Axes {
    fn compute_x(&self, offered_ratio: f64) -> f64 {
        (PLOT_LEFT + offered_ratio / MAX_OFFERED_RATIO * PLOT_WIDTH).round()
    }

    fn compute_y(&self, goodput_ratio: f64) -> f64 {
        let max_ratio = f64::from(self.goodput_step_count) * GOODPUT_STEP;
        (PLOT_BOTTOM - goodput_ratio / max_ratio * PLOT_HEIGHT).round()
    }

    fn draw_grid(&self) -> Vec<String> {
        let mut elements = Vec::new();
        for step in 0..=self.goodput_step_count {
            let ratio = f64::from(step) * GOODPUT_STEP;
            let y = self.compute_y(ratio);
            elements.push(format!(
                r#"<path d="M{PLOT_LEFT} {y}h{PLOT_WIDTH}" stroke="{GRID_COLOR}"/>"#
            ));
            elements.push(draw_text(
                PLOT_LEFT - 8.0,
                y + 4.0,
                "end",
                &format!("{}%", 100.0 * ratio),
            ));
        }
        for step in 0..=(MAX_OFFERED_RATIO / OFFERED_STEP) as u32 {
            let ratio = f64::from(step) * OFFERED_STEP;
            elements.push(draw_text(
                self.compute_x(ratio),
                PLOT_BOTTOM + 18.0,
                "middle",
                &format!("{ratio}×"),
            ));
        }
        elements.push(draw_text(
            PLOT_LEFT + PLOT_WIDTH / 2.0,
            PLOT_BOTTOM + 18.0 + LINE_HEIGHT,
            "middle",
            "Offered calls, as a multiple of capacity",
        ));
        elements
    }

    /// Returns the elements for the line of `series`, its markers and its entry in the legend.
    fn draw_series(&self, series: &Series) -> Vec<String> {
        let (color, server_name, legend_column) = if series.is_baseline {
            (BASELINE_COLOR, "baseline", 1.0)
        } else {
            (SUBJECT_COLOR, "r-server", 0.0)
        };
        let (dashes, legend_row) = match series.client {
            ClientKind::Official => ("none", 0.0),
            ClientKind::RClient => ("6 4", 1.0),
        };
        let style =
            format!(r#"fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}""#);
        let legend_x = PLOT_LEFT + legend_column * LEGEND_COLUMN_WIDTH;
        let legend_y = 52.0 + legend_row * LINE_HEIGHT;
        let title = format!("{server_name}, {}", series.client.name());
        let mut elements = vec![
            format!(r#"<path d="M{legend_x} {legend_y}h26" {style}/>"#),
            draw_text(legend_x + 34.0, legend_y + 4.0, "start", &title),
        ];

        let mut vertices = Vec::new();
        for point in &series.points {
            let x = self.compute_x(point.offered_ratio);
            let y = self.compute_y(point.goodput_ratio);
            vertices.push(format!("{x},{y}"));
            elements.push(format!(
                r#"<circle cx="{x}" cy="{y}" r="3" fill="{color}"/>"#
            ));
        }
        elements.push(format!(
            r#"<polyline points="{}" {style}/>"#,
            vertices.join(" ")
        ));
        elements
    }
}

fn draw_text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vertical_axis_extends_to_the_highest_point() {
        let points = [(0.0, 0.0), (4.0, 1.5)].map(|(offered_ratio, goodput_ratio)| Point {
            offered_ratio,
            goodput_ratio,
        });
        let chart = draw_chart(&[Series {
            client: ClientKind::Official,
            is_baseline: false,
            points: points.into(),
        }]);

        assert!(chart.contains(r#"points="64,370 694,100""#), "{chart}");
        assert!(chart.contains(">150%<"), "{chart}");
    }
}
