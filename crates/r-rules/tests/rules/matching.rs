//! Which rules match a request.

use crate::fixture::{Fixture, TestRequest, get, parse_rules};

pub const SITE_RULES: &str = "
    exclude = ['/hooks/**']
    rule = [
        { name = 'login', methods = ['post'], paths = ['/auth/login'], limit = '9999/h' },
        { name = 'docs', methods = ['GET'], paths = ['/docs/**'], exclude = ['/docs/free'], limit = '9999/h' },
        { name = 'posts', paths = ['/users/{id}/posts'], limit = '9999/h' },
        { name = 'rest', fallback = true, callers = 'anonymous', limit = '9999/h' },
        { name = 'members', fallback = true, callers = 'identified', limit = '9999/h' },
    ]";

#[tokio::test(start_paused = true)]
async fn fallback_applies_only_to_routes_without_a_rule() {
    let fixture = Fixture::new(SITE_RULES);
    let cases: [(_, &[&str]); 10] = [
        (TestRequest::new("POST", "/auth/login"), &["login"]),
        (get("/auth/login"), &["rest"]),
        (get("/docs"), &["docs"]),
        (get("/docs/a/b"), &["docs"]),
        (get("/docs/free"), &["rest"]),
        (get("/docsearch"), &["rest"]),
        (get("/users/7/posts").with_identity("7"), &["posts"]),
        (get("/users/7/posts/1"), &["rest"]),
        (get("/").with_identity("7"), &["members"]),
        (TestRequest::new("POST", "/hooks/mail"), &[]),
    ];
    for (case_index, (request, expected)) in cases.into_iter().enumerate() {
        assert_eq!(
            fixture.get_policy_names(&request).await,
            expected,
            "case {case_index}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn non_canonical_path_does_not_bypass_a_rule() {
    let fixture = Fixture::new(SITE_RULES);
    for path in [
        "//auth//login",
        "/auth/login/",
        "/auth/login?next=/hooks/a",
        "/auth/%6cogin",
        "/auth%2Flogin",
        "/AUTH/Login",
        "/auth/login;v=1",
        "/auth/login;v=%2Fa",
        "/auth/./login",
        "/x/../auth/login",
        "/hooks/../auth/login",
        "/hooks/%2e%2e/auth/login",
        "/hooks/..%2fauth/login",
        "/hooks/..;/auth/login",
        "/hooks/..%5Cauth%5Clogin",
        "http://shop.test/auth/login",
    ] {
        let policy_names = fixture
            .get_policy_names(&TestRequest::new("POST", path))
            .await;
        assert!(
            policy_names.contains(&"login".into()),
            "{path}: {policy_names:?}"
        );
    }
    assert_eq!(
        fixture
            .get_policy_names(&TestRequest::new("HEAD", "/docs/a"))
            .await,
        ["docs"]
    );
}

#[tokio::test(start_paused = true)]
async fn exclusion_applies_only_to_the_canonical_path() {
    let fixture = Fixture::new(SITE_RULES);
    for path in ["/x/../hooks/a", "/HOOKS/a", "/%68ooks/a", "//hooks/a"] {
        assert_eq!(
            fixture.get_policy_names(&get(path)).await,
            ["rest"],
            "{path}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn matching_rules_are_charged_atomically() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'site', limit = '10/h', key = 'constant' },
            { name = 'user', limit = '10/h', key = 'identity', cost = 2 },
        ]",
    );
    assert_eq!(
        fixture.count_admitted(&get("/").with_identity("a")).await,
        5
    );
    assert_eq!(
        fixture.count_admitted(&get("/").with_identity("b")).await,
        5
    );
    assert_eq!(
        fixture.count_admitted(&get("/").with_identity("c")).await,
        0
    );
}

#[tokio::test(start_paused = true)]
async fn count_survives_a_limit_change_but_not_a_namespace_change() {
    let format_rules = |limit| format!("rule = [{{ name = 'all', limit = '{limit}/h' }}]");
    let mut fixture = Fixture::new(&format_rules(3));
    assert_eq!(fixture.count_admitted(&get("/")).await, 3);
    fixture.replace_rules(parse_rules(&format_rules(5), &[]).unwrap());
    assert_eq!(fixture.count_admitted(&get("/")).await, 2);

    let mut table = parse_rules(&format_rules(5), &[]).unwrap().table().clone();
    table.namespace = "blog".into();
    fixture.replace_rules(r_rules::Rules::new(table).unwrap());
    assert_eq!(fixture.count_admitted(&get("/")).await, 5);
}

#[tokio::test(start_paused = true)]
async fn only_an_unambiguous_match_suppresses_a_fallback() {
    let fixture = Fixture::new(
        "rule = [
            { name = 'public', methods = ['GET'], paths = ['/public/**'], exclude = ['/public/export/all'], limit = '100/h' },
            { name = 'export', paths = ['/{org}/export/**'], fallback = true, limit = '1/h' },
        ]",
    );
    assert_eq!(
        fixture.get_policy_names(&get("/public/export")).await,
        ["public"]
    );
    for (method, path) in [
        ("GET", "/PUBLIC/export"),
        ("GET", "/%70ublic/export"),
        ("GET", "/public;a/export"),
        ("GET", "/public/export/ALL"),
        ("get", "/public/export"),
    ] {
        let policy_names = fixture
            .get_policy_names(&TestRequest::new(method, path))
            .await;
        assert_eq!(policy_names, ["public", "export"], "{method} {path}");
    }
}

#[tokio::test(start_paused = true)]
async fn ambiguous_path_matching_too_many_rules_gets_400() {
    let rules_text: String = (0..50)
        .map(|index| format!("[[rule]]\nname = 'r{index}'\npaths = ['/{index}']\nlimit = '1/h'\n"))
        .collect();
    let fixture = Fixture::new(&rules_text);
    let path: String = (0..50).map(|index| format!("/{index}/..")).collect();
    assert_eq!(fixture.get_status(&get(&path)).await, 400);
    assert_eq!(fixture.get_status(&get("/7")).await, 200);
}
