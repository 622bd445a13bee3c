"""A single-file Django app that creates a user and enqueues a job in one transaction.

python app.py migrate && shiftboss migrate
python app.py runserver & curl -d email=a@example.com localhost:8000/signup
shiftboss work -- python app.py worker
"""

import sys

import django
import shiftboss
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import execute_from_command_line
from django.db import IntegrityError, connection, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path

settings.configure(
    ALLOWED_HOSTS=["localhost"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": "shiftboss.db",
            # IMMEDIATE waits for the supervisor's write lock; a deferred transaction would fail.
            "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        }
    },
    EMAIL_BACKEND="django.core.mail.backends.console.EmailBackend",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="only for this example",
)
django.setup()
worker = shiftboss.Worker()


def create_account(request: HttpRequest) -> JsonResponse:
    email = request.POST["email"]
    try:
        with transaction.atomic():
            receipt = shiftboss.Producer(connection).enqueue("welcome", {"to": email})
            get_user_model().objects.create_user(email, email)
    except IntegrityError:
        return JsonResponse({"error": "already signed up"}, status=409)
    return JsonResponse({"job": receipt})


@worker.handler(name="welcome", backoff=["10s", "5m"])
def send_welcome_mail(job: shiftboss.Job) -> None:
    user = get_user_model().objects.get(username=job.payload["to"])
    user.email_user("Welcome", "Thank you for signing up.")


urlpatterns = [path("signup", create_account)]

if __name__ == "__main__":
    worker.run() if sys.argv[1:] == ["worker"] else execute_from_command_line()
