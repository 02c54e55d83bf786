"""Writes tickets.xlsx: generated support tickets, on a sheet to train on and a sheet to test with."""

import random
from itertools import product

import openpyxl

# For each team, the subjects of its tickets and the problem that each one describes.
TEAMS = {
    "Billing": {
        "Double charge": "I was charged twice this month",
        "Invoice": "I need an invoice with our tax number",
        "Refund": "my refund has not arrived",
        "Price": "the bill is higher than the price you quoted",
    },
    "Shipping": {
        "Late parcel": "my parcel is a week late",
        "Address": "the order went to my old address",
        "Tracking": "the tracking number does not work",
        "Damage": "the box arrived crushed",
    },
    "Accounts": {
        "Password": "I cannot reset my password",
        "Locked out": "my login is locked",
        "Email": "I want to change the email on my profile",
        "Closing": "please delete my profile",
    },
    "Engineering": {
        "Crash": "the app crashes when I open a report",
        "Slow": "every page takes a minute to load",
        "Error": "the export ends with error 500",
        "Sync": "my changes do not sync to my phone",
    },
}
OPENINGS = ["Hello,", "Good morning,", "Sorry to write again, but", "Hi,", "Since Monday,"]
CLOSINGS = ["Thanks.", "Can you help?", "It is urgent.", "There is no hurry."]

rng, tickets = random.Random(0), []
for team, kinds in TEAMS.items():
    for (subject, problem), opening, closing in product(kinds.items(), OPENINGS, CLOSINGS):
        tickets.append([rng.choice([subject, "Help", "Question"]), f"{opening} {problem}. {closing}", team])
rng.shuffle(tickets)

book = openpyxl.Workbook(write_only=True)
for title, numbers in (("Train", range(260)), ("Test", range(260, len(tickets)))):
    sheet = book.create_sheet(title)
    for row in (["ID", "Subject", "Body", "Team"], *([1000 + number, *tickets[number]] for number in numbers)):
        sheet.append(row)
book.save("tickets.xlsx")
