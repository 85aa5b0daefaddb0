//! The questions, as `controls.toml` has them.

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Catalogue {
    pub(crate) area: Vec<Area>,
    pub(crate) threat: Vec<Threat>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Area {
    pub(crate) title: String,
    pub(crate) control: Vec<Question>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Question {
    pub(crate) id: String,
    pub(crate) question: String,
    pub(crate) remedy: String,
    #[serde(default)]
    pub(crate) declared: bool,
    pub(crate) isolates: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Threat {
    pub(crate) attack: String,
    pub(crate) controls: Vec<String>,
    pub(crate) remains: String,
}

impl Catalogue {
    pub(crate) fn read() -> Result<Self, toml::de::Error> {
        toml::from_str(include_str!("../controls.toml"))
    }

    pub(crate) fn questions(&self) -> impl Iterator<Item = &Question> {
        self.area.iter().flat_map(|area| &area.control)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_and_threat_names_a_control_that_exists() {
        let catalogue = Catalogue::read().unwrap();
        let cases = outgate_fixtures::cases(&[]).unwrap();
        let named = cases
            .iter()
            .map(|case| &case.control)
            .chain(catalogue.threat.iter().flat_map(|threat| &threat.controls));
        for id in named {
            assert_eq!(catalogue.questions().filter(|question| question.id == *id).count(), 1, "{id}");
        }
        assert_eq!(catalogue.area.len(), 11);
    }
}
