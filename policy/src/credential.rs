//! `[credentials.NAME]`: where a secret comes from, and how it is sent.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::control::PostUrl;
use crate::error::suggest;
use crate::file::{HeaderFormat, HeaderName, Placeholder, Spanned, Text, Timeout, Variable, value};
use crate::{Diagnostic, Scheme, Target};

const PLACEHOLDER: &str = "outgate-placeholder";
/// How often a command is run again, and how long a token is used whose server gives it no lifetime.
const USUAL_REFRESH: Duration = Duration::from_secs(15 * 60);

/// Where a secret lives, and how it is sent. The secret itself is never here.
#[derive(Debug, Clone, PartialEq)]
pub struct Credential {
    pub name: String,
    pub source: SecretSource,
    /// The header's name, as the policy spells it.
    pub header: String,
    /// The query parameter that carries it, in place of the header.
    pub query: Option<String>,
    /// The header's or the parameter's value, with `{}` for the secret.
    pub format: String,
    /// With one, `{}` stands for it and the secret as HTTP Basic encodes them.
    pub username: Option<String>,
    /// The variable in which the sandbox gets `placeholder`.
    pub sandbox_env: Option<String>,
    pub placeholder: String,
    refresh: Option<Duration>,
    pub(crate) other_keys: Vec<String>,
}

/// Where a credential's value comes from.
#[derive(Debug, Clone, PartialEq)]
pub enum SecretSource {
    Variable(String),
    File(PathBuf),
    /// A program and its arguments. It prints the secret.
    Command(Vec<String>),
    Oauth(Box<OauthClient>),
    /// It has no value of its own: each request is signed with these keys.
    Aws(Box<AwsKeys>),
}

/// A client that gets access tokens from an OAuth server.
#[derive(Debug, Clone, PartialEq)]
pub struct OauthClient {
    pub token_url: Target,
    pub client_id: String,
    pub client_secret: Option<Credential>,
    /// With one, the grant is `refresh_token`, and otherwise `client_credentials`.
    pub refresh_token: Option<Credential>,
    /// Further fields of the form, such as `scope`.
    pub fields: Vec<(&'static str, String)>,
}

/// What an AWS Signature Version 4 is made with.
#[derive(Debug, Clone, PartialEq)]
pub struct AwsKeys {
    pub access_key: Credential,
    pub secret_key: Credential,
    pub session_token: Option<Credential>,
    pub region: String,
    pub service: String,
}

impl Credential {
    pub fn aws(&self) -> Option<&AwsKeys> {
        match &self.source {
            SecretSource::Aws(keys) => Some(keys),
            _ => None,
        }
    }

    /// The credentials that it is made from, or signs with.
    pub fn parts(&self) -> Vec<&Self> {
        match &self.source {
            SecretSource::Oauth(client) => client.client_secret.iter().chain(&client.refresh_token).collect(),
            SecretSource::Aws(keys) => {
                [&keys.access_key, &keys.secret_key].into_iter().chain(&keys.session_token).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The credentials whose values a broker needs in order to send this one.
    pub fn held_by_sender(&self) -> Vec<&Self> {
        if self.aws().is_some() { self.parts() } else { vec![self] }
    }

    /// Whether its value is made by a command or a server, and made again before it expires.
    pub fn is_renewed(&self) -> bool {
        matches!(self.source, SecretSource::Command(_) | SecretSource::Oauth(_))
    }

    /// How long a new value is used. `lifetime` is how long its issuer says that it lasts.
    pub fn renewal_period(&self, lifetime: Option<Duration>) -> Duration {
        let ahead_of_expiry = lifetime.map(|lifetime| lifetime / 2);
        ahead_of_expiry.into_iter().chain(self.refresh).min().unwrap_or(USUAL_REFRESH)
    }

    /// The files that its command names, each as it is written: the words that start with `/`, `./` or `../`,
    /// and a program that has a folder.
    pub fn command_paths(&self) -> impl Iterator<Item = &str> {
        let words = match &self.source {
            SecretSource::Command(words) => &words[..],
            _ => &[],
        };
        let is_path = |(position, word): &(usize, &String)| {
            ["/", "./", "../"].iter().any(|start| word.starts_with(start))
                || (*position == 0 && word.contains('/'))
        };
        words.iter().enumerate().filter(is_path).map(|(_, word)| word.as_str())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CredentialTable {
    /// The variable that holds the secret. The sandbox gets a placeholder in it.
    from_env: Option<String>,
    /// The file that holds the secret. It is read again when it changes.
    from_file: Option<PathBuf>,
    /// A program and its arguments, which print the secret. It runs on the host, with no shell.
    from_command: Option<CommandWords>,
    oauth: Option<OauthTable>,
    aws: Option<AwsTable>,
    /// How often the command is run again, or at most how long an OAuth token is used. Default: 15 min, or half a token's life.
    refresh: Option<Spanned<Text<Timeout>>>,
    /// The header that carries it, spelt as it is to be sent. Default: Authorization.
    header: Option<Text<HeaderName>>,
    /// The query parameter that carries it, in place of a header.
    query: Option<Text<ParameterName>>,
    /// The header's value, with {} for the secret. Default: "Bearer {}" for Authorization, else "{}".
    format: Option<Text<HeaderFormat>>,
    /// Sends the secret as this user's password, with HTTP Basic.
    username: Option<String>,
    /// The variable in which the sandbox gets the placeholder. Default: from_env.
    sandbox_env: Option<Text<Variable>>,
    /// What the sandbox holds in the secret's place, for a client that checks a key's shape.
    placeholder: Option<Text<Placeholder>>,
    /// Further headers and query parameters in which the host takes a key, and which are refused.
    #[serde(default)]
    other_keys: Vec<Text<HeaderName>>,
}

/// Gets the secret from an OAuth server, and renews it before it expires.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with token_url, client_id and client_secret")]
struct OauthTable {
    /// The server's token endpoint.
    token_url: Spanned<Text<PostUrl>>,
    client_id: String,
    /// The credential that holds the client's secret.
    client_secret: Option<Spanned<String>>,
    /// The credential that holds a refresh token. With one, the token is that user's and not the client's.
    refresh_token: Option<Spanned<String>>,
    /// The scopes to ask for, with spaces between them.
    scope: Option<String>,
    /// The API that the token is for, where the server wants that as `audience`.
    audience: Option<String>,
    /// The same, where it wants that as `resource`.
    resource: Option<String>,
}

/// Signs each request with AWS Signature Version 4.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with access_key, secret_key, region and service")]
struct AwsTable {
    /// The credential that holds the access key's ID.
    access_key: Spanned<String>,
    /// The credential that holds the secret key.
    secret_key: Spanned<String>,
    /// The credential that holds a session token, if the key needs one.
    session_token: Option<Spanned<String>>,
    region: Text<ScopePart>,
    /// The service's name in signatures, such as "s3" or "bedrock".
    service: Text<ScopePart>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "Vec<String>")]
struct CommandWords(Vec<String>);

impl TryFrom<toml::Value> for CommandWords {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let words: Vec<String> = value.try_into().unwrap_or_default();
        if words.first().is_some_and(|program| !program.trim().is_empty()) {
            return Ok(Self(words));
        }
        Err(
            "a command is a list of words\nwrite the program and each argument apart, as in [\"pass\", \"show\", \"model\"]",
        )
    }
}

value!(ParameterName(String), |text| {
    let is_word =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_word
        .then(|| text.to_owned())
        .ok_or(format!("{text:?} is not a parameter's name\nwrite the name alone, such as \"api_key\""))
});
value!(ScopePart(String), |text| {
    let is_word =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_word.then(|| text.to_owned()).ok_or(format!(
        "{text:?} is not a region's or a service's name\nwrite it as in \"us-east-1\" or \"s3\""
    ))
});

/// In the order of their names.
pub(crate) fn compile(
    tables: BTreeMap<Spanned<String>, CredentialTable>,
) -> Result<Vec<Credential>, Diagnostic> {
    let (composite, plain): (Vec<_>, Vec<_>) =
        tables.into_iter().partition(|(_, table)| table.oauth.is_some() || table.aws.is_some());
    let composite_names = Vec::from_iter(composite.iter().map(|(name, _)| name.get_ref().clone()));
    let mut credentials = Vec::new();
    for (name, table) in plain.into_iter().chain(composite) {
        let part = |name: Spanned<String>| {
            if composite_names.contains(name.get_ref()) {
                let fix = "name one that has `from_env`, `from_file` or `from_command`";
                return Err(Diagnostic::error(
                    name.span(),
                    "this credential is itself made from others",
                    fix,
                ));
            }
            // It is not repeated, since it may be the secret itself.
            let fix =
                "this key takes the name of another [credentials] table, which says where the secret is";
            find(&credentials, &name)
                .cloned()
                .map_err(|_| Diagnostic::error(name.span(), "no credential has this name", fix))
        };
        let compiled = credential(name, table, part)?;
        credentials.push(compiled);
    }
    credentials.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(credentials)
}

pub(crate) fn find<'a>(
    credentials: &'a [Credential],
    name: &Spanned<String>,
) -> Result<&'a Credential, Diagnostic> {
    credentials.iter().find(|credential| credential.name == *name.get_ref()).ok_or_else(|| {
        let known: Vec<_> = credentials.iter().map(|credential| credential.name.as_str()).collect();
        let add = format!("add [credentials.{}] with its `from_env` or `from_file`", name.get_ref());
        let fix = if known.is_empty() { add } else { suggest(name.get_ref(), &known) };
        Diagnostic::error(name.span(), format!("there is no [credentials.{}] table", name.get_ref()), fix)
    })
}

fn credential(
    name: Spanned<String>,
    table: CredentialTable,
    part: impl Fn(Spanned<String>) -> Result<Credential, Diagnostic>,
) -> Result<Credential, Diagnostic> {
    let mistake = |message: &str, fix: &str| Err(Diagnostic::error(name.span(), message, fix));
    let sandbox_env = table.sandbox_env.map(|variable| variable.0.0).or(table.from_env.clone());
    let sources = [
        table.from_env.map(SecretSource::Variable),
        table.from_file.map(SecretSource::File),
        table.from_command.map(|words| SecretSource::Command(words.0)),
        table.oauth.map(|oauth| oauth_client(oauth, &part)).transpose()?,
        table.aws.map(|aws| aws_keys(aws, &part)).transpose()?,
    ];
    let mut sources = sources.into_iter().flatten();
    let (Some(source), None) = (sources.next(), sources.next()) else {
        return mistake(
            "a credential has one source",
            "give one of `from_env`, `from_file`, `from_command`, `oauth` and `aws`",
        );
    };
    let has_header_keys = table.header.is_some() || table.username.is_some();
    if table.query.is_some() && has_header_keys {
        return mistake(
            "`query` takes the place of a header",
            "remove `query`, or else `header` and `username`",
        );
    }
    if matches!(source, SecretSource::Aws(_))
        && (has_header_keys || table.query.is_some() || table.format.is_some())
    {
        return mistake(
            "a signature has headers of its own",
            "remove `header`, `query`, `format` and `username`",
        );
    }
    let header = table.header.map_or("Authorization".to_owned(), |header| header.0.0);
    let usual = match &table.username {
        Some(_) => "Basic {}",
        None if table.query.is_none() && header.eq_ignore_ascii_case("authorization") => "Bearer {}",
        None => "{}",
    };
    let credential = Credential {
        name: name.into_inner(),
        source,
        header,
        query: table.query.map(|name| name.0.0),
        format: table.format.map_or(usual.to_owned(), |format| format.0.0),
        username: table.username,
        sandbox_env,
        placeholder: table.placeholder.map_or(PLACEHOLDER.to_owned(), |placeholder| placeholder.0.0),
        refresh: table.refresh.as_ref().map(|refresh| refresh.get_ref().0.0),
        other_keys: table.other_keys.into_iter().map(|name| name.0.0).collect(),
    };
    match table.refresh.filter(|_| !credential.is_renewed()) {
        Some(refresh) => {
            let fix = "remove it; a file is read again whenever it changes";
            Err(Diagnostic::error(refresh.span(), "`refresh` is for `from_command` and `oauth`", fix))
        }
        None => Ok(credential),
    }
}

fn oauth_client(
    table: OauthTable,
    part: &impl Fn(Spanned<String>) -> Result<Credential, Diagnostic>,
) -> Result<SecretSource, Diagnostic> {
    let span = table.token_url.span();
    let token_url = table.token_url.into_inner().0.0;
    let host = &token_url.destination.host;
    if token_url.scheme == Scheme::Http && !host.address().is_some_and(|ip| ip.is_loopback()) {
        return Err(Diagnostic::error(
            span,
            "the client's secret would be sent unencrypted",
            "use an https URL",
        ));
    }
    if table.client_secret.is_none() && table.refresh_token.is_none() {
        let fix = "add `client_secret` or `refresh_token`, with the name of a [credentials] table";
        return Err(Diagnostic::error(span, "there is nothing to log in with", fix));
    }
    let fields = [("scope", table.scope), ("audience", table.audience), ("resource", table.resource)];
    Ok(SecretSource::Oauth(Box::new(OauthClient {
        token_url,
        client_id: table.client_id,
        client_secret: table.client_secret.map(part).transpose()?,
        refresh_token: table.refresh_token.map(part).transpose()?,
        fields: fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
    })))
}

fn aws_keys(
    table: AwsTable,
    part: &impl Fn(Spanned<String>) -> Result<Credential, Diagnostic>,
) -> Result<SecretSource, Diagnostic> {
    Ok(SecretSource::Aws(Box::new(AwsKeys {
        access_key: part(table.access_key)?,
        secret_key: part(table.secret_key)?,
        session_token: table.session_token.map(part).transpose()?,
        region: table.region.0.0,
        service: table.service.0.0,
    })))
}
